//! Asking the kernel what a socket wants of a group.

use std::ffi::c_int;
use std::net::IpAddr;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::sys::kernel_socket::KernelSocket;
use crate::sys::message::parse_address;
use crate::sys::{Errno, Result};

/// Which sources of a group a socket wants.
pub enum SourceFilter {
    Only(Vec<IpAddr>),
    AllBut(Vec<IpAddr>),
}

impl SourceFilter {
    pub fn admits(&self, source: IpAddr) -> bool {
        match self {
            Self::Only(sources) => sources.contains(&source),
            Self::AllBut(sources) => !sources.contains(&source),
        }
    }
}

/// The kernel's `group_filter`, with room for as many sources as we follow.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct GroupFilter {
    interface: u64,
    group: [u8; 128],
    mode: u32,
    count: u32,
    sources: [[u8; 128]; 64],
}

/// Which of a group's sources the socket wants on an interface. `None` if it has not joined there.
pub fn membership(
    socket: KernelSocket,
    interface: u32,
    group: IpAddr,
) -> Result<Option<SourceFilter>> {
    let mut filter = GroupFilter::new_zeroed();
    let room = filter.sources.len();
    (filter.interface, filter.count) = (interface.into(), room as u32);
    let (level, family) = match group {
        IpAddr::V4(v4) => {
            filter.group[4..8].copy_from_slice(&v4.octets());
            (IPPROTO_IP, libc::AF_INET)
        }
        IpAddr::V6(v6) => {
            filter.group[8..24].copy_from_slice(&v6.octets());
            (IPPROTO_IPV6, libc::AF_INET6)
        }
    };
    filter.group[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    match socket.ask((level, libc::MCAST_MSFILTER), &mut filter) {
        Err(Errno::ADDRNOTAVAIL | Errno::NODEV) => return Ok(None),
        asked => asked?,
    }
    let listed = filter.sources.get(..filter.count as usize);
    let listed = listed.ok_or(Errno::NOBUFS)?;
    let addresses = listed.iter().filter_map(|source| parse_address(source));
    let sources = addresses.map(|source| source.ip()).collect();
    Ok(Some(match filter.mode as c_int {
        libc::MCAST_INCLUDE => SourceFilter::Only(sources),
        _ => SourceFilter::AllBut(sources),
    }))
}
