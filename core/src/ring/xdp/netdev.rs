//! What the ring asks the kernel about its interface.

use std::ffi::c_ulong;
use std::os::fd::AsRawFd;

use crate::sys::netlink::{self, Netlink};
use crate::sys::private_fd::PrivateFd;
use crate::sys::raw::{output, syscall};
use crate::sys::{Errno, Result};

/// `struct ifreq`.
#[derive(Default)]
#[repr(C)]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    value: [usize; 3],
}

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
    /// `value` must be valid for `command`.
    unsafe fn ask(&self, command: c_ulong, value: usize) -> Result<usize> {
        let mut request = Request::default();
        for (command, value) in [(libc::SIOCGIFNAME, self.index as usize), (command, value)] {
            request.value[0] = value;
            self.socket.with(|fd| {
                let arguments = [
                    fd.as_raw_fd() as usize,
                    command as usize,
                    output(&mut request),
                ];
                // SAFETY: both commands take an `ifreq`, and the caller vouches for its value.
                unsafe { syscall(libc::SYS_ioctl, arguments) }
            })?;
        }
        Ok(request.value[0])
    }

    /// The `IFF_` flags.
    pub fn flags(&self) -> Result<i32> {
        // SAFETY: the command reads no value.
        unsafe { self.ask(libc::SIOCGIFFLAGS, 0) }.map(|flags| (flags as u16).into())
    }

    /// How many receive queues are in use.
    pub fn receive_queues(&self) -> Result<u32> {
        const GET_CHANNELS: u32 = 0x3c;
        let mut channels = Channels {
            command: GET_CHANNELS,
            ..Channels::default()
        };
        // SAFETY: the value points to the structure that its first word announces.
        match unsafe { self.ask(libc::SIOCETHTOOL, output(&mut channels)) } {
            // Drivers with one queue do not bother to answer.
            Ok(_) | Err(Errno::OPNOTSUPP) => Ok((channels.receive + channels.combined).max(1)),
            Err(error) => Err(error),
        }
    }

    /// The id of the XDP program that is attached.
    pub fn program_id(&self) -> Option<u32> {
        const PROGRAM_ID: u16 = 4;
        // A `struct ifinfomsg`.
        let request = netlink::Request::new(libc::RTM_GETLINK, &[0, self.index, 0, 0]);
        let mut netlink = Netlink::open(None).ok()?;
        let (_, attributes) = netlink.get::<[u32; 4]>(&request).ok()?;
        attributes.nested(libc::IFLA_XDP).value(PROGRAM_ID)
    }
}
