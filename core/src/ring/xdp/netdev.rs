//! What the ring asks the kernel about its interface.

use std::ffi::c_ulong;
use std::os::fd::AsRawFd;
use std::ptr;

use crate::sys::netlink;
use crate::sys::private_fd::PrivateFd;
use crate::sys::raw::{output, syscall};
use crate::sys::{Errno, Result};

/// `struct ethtool_channels`.
#[derive(Default)]
#[repr(C)]
struct Channels {
    command: u32,
    limits: [u32; 4],
    receive: u32,
    send: u32,
    other: u32,
    combined: u32,
}

pub struct Netdev {
    socket: PrivateFd,
    index: u32,
}

impl Netdev {
    pub fn open(index: u32) -> Result<Self> {
        let socket = netlink::open_socket(None)?;
        Ok(Self { socket, index })
    }

    /// Goes by the index, since the name can change.
    ///
    /// # Safety
    /// `data` must be valid for `command`.
    unsafe fn ask(&self, command: c_ulong, data: *mut Channels) -> Result<libc::ifreq> {
        self.socket.with(|fd| {
            let fd = fd.as_raw_fd() as usize;
            // SAFETY: zeros make an `ifreq`, both commands take one, and the caller vouches for its
            // data.
            unsafe {
                let ioctl = |command, request: &mut libc::ifreq| {
                    syscall(libc::SYS_ioctl, [fd, command as usize, output(request)])
                };
                let mut request: libc::ifreq = std::mem::zeroed();
                request.ifr_ifru.ifru_ifindex = self.index.cast_signed();
                ioctl(libc::SIOCGIFNAME, &mut request)?;
                request.ifr_ifru.ifru_data = data.cast();
                ioctl(command, &mut request)?;
                Ok(request)
            }
        })
    }

    /// The `IFF_` flags.
    pub fn flags(&self) -> Result<i32> {
        // SAFETY: the command reads no data, and fills the flags in.
        unsafe {
            let answer = self.ask(libc::SIOCGIFFLAGS, ptr::null_mut())?;
            Ok(answer.ifr_ifru.ifru_flags.cast_unsigned().into())
        }
    }

    /// How many receive queues are in use.
    pub fn receive_queues(&self) -> Result<u32> {
        const GET_CHANNELS: u32 = 0x3c;
        let mut channels = Channels {
            command: GET_CHANNELS,
            ..Channels::default()
        };
        // SAFETY: the data points to the structure that its first word announces.
        match unsafe { self.ask(libc::SIOCETHTOOL, &mut channels) } {
            // Drivers with one queue do not bother to answer.
            Ok(_) | Err(Errno::OPNOTSUPP) => Ok((channels.receive + channels.combined).max(1)),
            Err(error) => Err(error),
        }
    }
}
