//! What the programs and the processes share.

use std::net::SocketAddr;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::proto::FlowKey;
use crate::sys::address;

/// Of a process's ring buffer.
pub const RING_BUFFER_BYTES: usize = 2 << 20;
/// The kernel's own header of a record: a length with two flags, and a word that is not for us.
pub const RECORD_HEADER: usize = 8;
/// The longest IP packet, in an Ethernet frame.
pub const LONGEST_FRAME: usize = 14 + 40 + u16::MAX as usize;
/// Set in a ring buffer's read position while its process needs no wake-up. Records are aligned,
/// so the kernel has no use for it.
pub const IS_POLLING: u64 = 1;

/// What a steering rule matches, with addresses and ports in the wire's byte order. What a rule
/// lacks is zero.
#[derive(Clone, Copy, PartialEq, Eq, IntoBytes, FromBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub local_address: [u8; 16],
    pub remote_address: [u8; 16],
    pub remote_port: [u8; 2],
    pub local_port: [u8; 2],
    pub protocol: u8,
    pub ip_version: u8,
    pub vlan: u16,
}

impl Key {
    pub fn new(key: &FlowKey, vlan: u16) -> Self {
        let encode = |end: SocketAddr| (address::padded(end.ip()), end.port().to_be_bytes());
        let (local_address, local_port) = encode(key.local());
        let (remote_address, remote_port) = key.remote().map(encode).unwrap_or_default();
        Self {
            local_address,
            remote_address,
            remote_port,
            local_port,
            protocol: key.protocol() as u8,
            ip_version: if key.local().is_ipv4() { 4 } else { 6 },
            vlan,
        }
    }

    pub fn for_any_sender(self) -> Self {
        Self {
            remote_address: [0; _],
            remote_port: [0; _],
            ..self
        }
    }
}

/// Which of a socket's datagrams its filter diverts.
#[derive(IntoBytes, FromBytes, Immutable)]
#[repr(C)]
pub struct SocketKey {
    pub cookie: u64,
    pub destination: [u8; 16],
    pub interface: u32,
    pub ip_version: u32,
}

impl SocketKey {
    pub fn new(cookie: u64, interface: u32, key: &FlowKey) -> Self {
        let key = Key::new(key, 0);
        Self {
            cookie,
            destination: key.local_address,
            interface,
            ip_version: key.ip_version.into(),
        }
    }
}

/// Where a rule's frames go, and which of them.
#[derive(Clone, Copy, IntoBytes, FromBytes, Immutable)]
#[repr(C)]
pub struct Target {
    /// The index of the process's ring buffer.
    pub slot: u32,
    pub longest_frame: u32,
    /// The one port of a bond whose datagrams count, or 0.
    pub port: u32,
    pub mac: [u8; 6],
    /// The process has the AF_XDP queues.
    pub has_queues: u8,
    /// Set by a program: a datagram has gone to the kernel, so all later ones have to follow it.
    pub has_spilled: u8,
}

impl Target {
    pub fn new(slot: u32, mac: [u8; 6], longest_frame: usize) -> Self {
        Self {
            slot,
            mac,
            longest_frame: longest_frame as u32,
            ..Self::new_zeroed()
        }
    }
}

/// Comes before each frame in a ring buffer. Alone, it says that a frame has not come this way.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    /// Of the frame, or 0.
    pub len: u32,
    /// With no frame: the kernel has not got it either.
    pub is_lost: u16,
    /// With a cookie: the size of the datagrams that UDP_GRO has coalesced in the frame, or 0.
    pub segment_size: u16,
    /// Of the socket whose filter has diverted the frame, or 0.
    pub cookie: u64,
    /// Of its arrival, by the steady clock.
    pub time: u64,
}
