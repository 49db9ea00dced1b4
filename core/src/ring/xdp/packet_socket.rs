//! Sending frames through an AF_PACKET socket, past the interface's qdisc.

use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::net::{AddressFamily, MMsgHdr, SendAncillaryBuffer, SendFlags, SocketType};

use crate::ring::BATCH;
use crate::stats::{RingCounter, RingStats};
use crate::sys::clock::Moment;
use crate::sys::network::LOOPBACK_INDEX;
use crate::sys::private_fd::{HotFd, PrivateFd};
use crate::sys::raw::{input, syscall};
use crate::sys::{Errno, Result};

/// How long a flush keeps trying a device that takes nothing.
const STALL_LIMIT: Duration = Duration::from_millis(10);
/// Frames count against it until the device has sent them.
const SEND_BUFFER: i32 = 4 << 20;
/// Their headers have to fit on a small stack.
const MOST_QUEUED: usize = BATCH / 2;

fn address_of(interface: u32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: interface.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; _],
    }
}

/// A socket that can never receive, whoever gets it.
pub fn open(interface: u32) -> Result<PrivateFd> {
    let socket = PrivateFd::socket(AddressFamily::PACKET, SocketType::RAW, None)?;
    let address = address_of(interface);
    socket.with_socket(|socket| {
        socket.drop_all_input()?;
        socket.set_option((libc::SOL_SOCKET, libc::SO_LOCK_FILTER), 1)?;
        socket.set_option((libc::SOL_SOCKET, libc::SO_SNDBUFFORCE), SEND_BUFFER)?;
        socket.set_option((libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS), 1)
    })?;
    socket.with(|fd| {
        let arguments = [fd.as_raw_fd() as _, input(&address), size_of_val(&address)];
        // SAFETY: the address has that length.
        unsafe { syscall(libc::SYS_bind, arguments) }
    })?;
    Ok(socket)
}

pub struct PacketSender {
    socket: HotFd,
    /// The queued frames, end to end.
    bytes: Vec<u8>,
    /// Where each begins, and the last ends.
    bounds: ArrayVec<usize, { MOST_QUEUED + 1 }>,
    /// The device has refused frames for a long time, so none is tried twice.
    is_stalled: bool,
    stats: RingStats,
}

impl PacketSender {
    pub fn new(socket: PrivateFd, largest_frame: usize, stats: RingStats) -> Self {
        Self {
            socket: socket.into(),
            bytes: vec![0; MOST_QUEUED * largest_frame],
            bounds: ArrayVec::from_iter([0]),
            is_stalled: false,
            stats,
        }
    }

    #[inline]
    pub fn queue(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        if self.bounds.is_full() {
            self.flush();
        }
        let start = self.bounds[self.bounds.len() - 1];
        let Some(frame) = self.bytes.get_mut(start..start + len) else {
            return false;
        };
        write(frame);
        self.bounds.push(start + len);
        true
    }

    /// A frame that the device does not take in time is counted and dropped.
    pub fn flush(&mut self) {
        let (mut done, mut stuck_since) = (0, None);
        while done + 1 < self.bounds.len() {
            match self.send(&self.bounds[done..]) {
                Ok(sent) => (done, stuck_since, self.is_stalled) = (done + sent, None, false),
                Err(Errno::AGAIN | Errno::NOBUFS) if !self.is_stalled => {
                    let waited = stuck_since.get_or_insert_with(Moment::now).elapsed();
                    self.is_stalled = waited > STALL_LIMIT;
                }
                Err(_) => {
                    self.stats.add(RingCounter::SendFailures, 1);
                    done += 1;
                }
            }
        }
        self.bounds.truncate(1);
    }

    /// Has an IP packet arrive on the loopback interface.
    pub fn loop_back(&self, packet: &[u8]) -> Result<()> {
        let ethertype = match packet.first().map(|byte| byte >> 4) {
            Some(4) => libc::ETH_P_IP,
            _ => libc::ETH_P_IPV6,
        };
        let frame = [&[0; 12][..], &(ethertype as u16).to_be_bytes(), packet].concat();
        let address = address_of(LOOPBACK_INDEX);
        self.socket.with(|fd| {
            let arguments = [
                fd.as_raw_fd() as _,
                input(&frame[..]),
                frame.len(),
                libc::MSG_DONTWAIT as _,
                input(&address),
                size_of_val(&address),
            ];
            // SAFETY: the frame and the address have those lengths.
            unsafe { syscall(libc::SYS_sendto, arguments) }.map(drop)
        })
    }

    /// The kernel refuses an empty frame only once it has made a buffer for it.
    pub fn rehearse(&self) {
        let _ = self.send(&[0, 0]);
    }

    /// Returns how many frames have gone.
    #[inline]
    fn send(&self, bounds: &[usize]) -> Result<usize> {
        match *bounds {
            [start, end] => (self.socket)
                .with(|fd| rustix::net::send(fd, &self.bytes[start..end], SendFlags::DONTWAIT))
                .map(|_| 1),
            _ => self.send_several(bounds),
        }
    }

    #[inline(never)]
    fn send_several(&self, bounds: &[usize]) -> Result<usize> {
        type Each<T> = ArrayVec<T, MOST_QUEUED>;
        let frame = |ends: &[usize]| [IoSlice::new(&self.bytes[ends[0]..ends[1]])];
        let frames = Each::from_iter(bounds.windows(2).map(frame));
        let mut controls = Each::from_iter(frames.iter().map(|_| SendAncillaryBuffer::default()));
        let parts = frames.iter().zip(&mut controls);
        let mut messages = Each::from_iter(parts.map(|(frame, none)| MMsgHdr::new(frame, none)));
        (self.socket).with(|fd| rustix::net::sendmmsg(fd, &mut messages, SendFlags::DONTWAIT))
    }
}
