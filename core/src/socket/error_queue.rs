//! The timestamps of sends that a NIC ring has made, which a program reads with MSG_ERRQUEUE.
//!
//! They are older than any on the kernel socket's own queue, since a ring sends only once that has
//! been read.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use libc::{IP_RECVERR, IPPROTO_IP, IPPROTO_IPV6, IPV6_RECVERR};
use zerocopy::IntoBytes;

use super::timestamps::Timestamps;
use crate::proto::{Protocol, as_ipv6};
use crate::ring::nic::{Arrived, SendStamp};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::message::Message;
use crate::sys::{Errno, Result};

/// Linux's default receive buffer. Stamps that do not fit are dropped, as there.
const MOST_BYTES: usize = 208 << 10;
const ORIGIN: u8 = libc::SO_EE_ORIGIN_TIMESTAMPING;

pub(super) struct ErrorQueue {
    pub timestamps: Timestamps,
    protocol: Protocol,
    /// Each with its packet's source.
    stamps: VecDeque<(SendStamp, SocketAddr)>,
    bytes: usize,
    /// The datagrams or bytes that have been sent since SOF_TIMESTAMPING_OPT_ID was set, if known.
    numbered: Cell<Option<u32>>,
    /// The datagrams among those that the kernel has not counted.
    uncounted: u32,
    /// Since the kernel socket's queue was last seen empty.
    has_kernel_sent: bool,
}

fn size_of_stamp(stamp: &SendStamp) -> usize {
    size_of::<(SendStamp, SocketAddr)>() + stamp.frame.len()
}

impl ErrorQueue {
    /// For options that may have been set at any time.
    pub fn new(protocol: Protocol, timestamps: Timestamps) -> Self {
        Self {
            timestamps,
            protocol,
            stamps: VecDeque::new(),
            bytes: 0,
            numbered: Cell::new(None),
            uncounted: 0,
            has_kernel_sent: true,
        }
    }

    /// Called just after they have been set.
    pub fn follow(&mut self, kernel: KernelSocket, timestamps: Timestamps) {
        if timestamps.are_numbered() && !self.timestamps.are_numbered() {
            let is_established = || kernel.tcp_info().is_ok_and(|info| info.is_established());
            self.uncounted = 0;
            self.numbered.set(match self.protocol {
                Protocol::Tcp if !is_established() => None,
                Protocol::Tcp if timestamps.number_from_oldest_byte() => {
                    kernel.outgoing().ok().map(|bytes| bytes as u32)
                }
                _ => Some(0),
            });
        }
        self.timestamps = timestamps;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.stamps.is_empty()
    }

    pub fn knows_numbers(&self) -> bool {
        !self.timestamps.are_numbered() || self.numbered.get().is_some()
    }

    /// Another process may have sent.
    pub fn forget_numbers(&self) {
        self.numbered.set(None);
    }

    /// In a forked child. The stamps are the parent's to read.
    pub fn inherit(&mut self) {
        (self.stamps, self.bytes) = (VecDeque::new(), 0);
        self.forget_numbers();
    }

    /// Counts a send, and gives its id.
    pub fn number(&self, bytes: usize) -> u32 {
        let step = match self.protocol {
            Protocol::Tcp => bytes as u32,
            Protocol::Udp => self.timestamps.of_sends().is_some().into(),
        };
        let numbered = self.numbered.get().map(|it| it.wrapping_add(step));
        self.numbered.set(numbered);
        (numbered.filter(|_| self.timestamps.are_numbered())).map_or(0, |it| it.wrapping_sub(1))
    }

    /// The same for a datagram that a ring has taken.
    pub fn number_datagram(&mut self) -> u32 {
        self.uncounted = self.uncounted.wrapping_add(1);
        self.number(0)
    }

    #[cold]
    pub fn count_kernel_send(&mut self, bytes: usize) {
        self.has_kernel_sent = true;
        self.number(bytes);
    }

    /// Whether a stamp of ours would overtake one of the kernel's.
    pub fn is_behind_kernel(&mut self, kernel: KernelSocket) -> bool {
        self.has_kernel_sent = self.has_kernel_sent && self.timestamps.owe_reports(kernel);
        self.has_kernel_sent
    }

    pub fn push(&mut self, stamp: SendStamp, source: SocketAddr) {
        if self.bytes < MOST_BYTES {
            self.bytes += size_of_stamp(&stamp);
            self.stamps.push_back((stamp, source));
        }
    }

    /// Whether the program's own call would find all that it has to.
    pub fn is_kernels_alone(&self) -> bool {
        self.is_empty() && (self.uncounted == 0 || !self.timestamps.are_numbered())
    }

    /// Reads the next stamp or error, be it ours or the kernel's.
    pub fn read(
        &mut self,
        (kernel, flags): (KernelSocket, c_int),
        message: &mut Message<'_>,
    ) -> Result<usize> {
        let Some((stamp, source)) = self.stamps.pop_front() else {
            let (len, source) = message.receive_from(kernel, flags)?;
            if source.is_none() {
                message.clear_address();
            }
            self.renumber(message);
            return Ok(len);
        };
        self.bytes -= size_of_stamp(&stamp);
        let mut buffers = message.buffers().ok_or(Errno::FAULT)?;
        let len = buffers.remaining().min(stamp.frame.len());
        if !buffers.fill_from(stamp.frame[..len].into()) || !message.can_be_described() {
            return Err(Errno::FAULT);
        }
        message.clear_address();
        let cut = libc::MSG_TRUNC * c_int::from(len < stamp.frame.len());
        let mut description =
            message.describe(libc::MSG_ERRQUEUE | cut | flags & libc::MSG_CMSG_CLOEXEC);
        let (time, hardware_time) = (stamp.time, 0);
        let arrived = Arrived {
            time,
            hardware_time,
        };
        self.timestamps.write(&mut description, arrived);
        let error = extended_error(&stamp, source, self.timestamps.name_source());
        match source {
            SocketAddr::V4(_) => description.add((IPPROTO_IP, IP_RECVERR), &error[..32]),
            SocketAddr::V6(_) => description.add((IPPROTO_IPV6, IPV6_RECVERR), &error),
        }
        Ok(len)
    }

    fn renumber(&self, message: &mut Message<'_>) {
        let names = [(IPPROTO_IP, IP_RECVERR), (IPPROTO_IPV6, IPV6_RECVERR)];
        message.edit_controls(|name, error| {
            if self.timestamps.are_numbered()
                && names.contains(&name)
                && error.get(4) == Some(&ORIGIN)
                && let Some(id) = error.get_mut(12..).and_then(|it| it.first_chunk_mut())
            {
                *id = (u32::from_ne_bytes(*id).wrapping_add(self.uncounted)).to_ne_bytes();
            }
        });
    }
}

/// A `sock_extended_err`, and its offender in the form of the socket's family.
fn extended_error(stamp: &SendStamp, source: SocketAddr, names_ipv4: bool) -> [u8; 44] {
    let mut error = [0; 44];
    let origin = u32::from_ne_bytes([ORIGIN, 0, 0, 0]);
    let words = [
        libc::ENOMSG as u32,
        origin,
        stamp.milestone as u32,
        stamp.id,
    ];
    error[..16].copy_from_slice(words.as_bytes());
    let (family, at, address): (_, _, &[u8]) = match source.ip() {
        _ if stamp.frame.is_empty() || source.is_ipv4() && !names_ipv4 => return error,
        IpAddr::V4(ip) => (libc::AF_INET, 20, &ip.octets()),
        ip => (libc::AF_INET6, 24, &as_ipv6(ip).octets()),
    };
    error[16..18].copy_from_slice((family as u16).as_bytes());
    error[at..at + address.len()].copy_from_slice(address);
    error
}
