//! The steering rules: a hash map of flow keys, which the program reads.

use std::net::SocketAddr;

use zerocopy::{Immutable, IntoBytes};

use super::bpf;
use crate::proto::{FlowKey, Protocol};
use crate::ring::MAX_RULES;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, address};

/// A flow key in the wire's byte order. What a key lacks is zero.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct MapKey {
    pub local_address: [u8; 16],
    pub remote_address: [u8; 16],
    pub remote_port: [u8; 2],
    pub local_port: [u8; 2],
    pub protocol: u16,
    pub ip_version: u16,
}

impl From<&FlowKey> for MapKey {
    fn from(key: &FlowKey) -> Self {
        let (local_address, local_port) = encode(key.local());
        let (remote_address, remote_port) = key.remote().map(encode).unwrap_or_default();
        Self {
            local_address,
            remote_address,
            remote_port,
            local_port,
            protocol: key.protocol() as u16,
            ip_version: if key.local().is_ipv4() { 4 } else { 6 },
        }
    }
}

fn encode(end: SocketAddr) -> ([u8; 16], [u8; 2]) {
    (address::padded(end.ip()), end.port().to_be_bytes())
}

pub struct Rules(PrivateFd);

impl Rules {
    pub fn new() -> Result<Self> {
        PrivateFd::open(|| bpf::create_hash_map::<MapKey>(MAX_RULES)).map(Self)
    }

    pub fn map(&self) -> &PrivateFd {
        &self.0
    }

    pub fn install(&self, key: &FlowKey) -> Result<()> {
        // The program would never look for it.
        if key.protocol() == Protocol::Tcp && !key.is_connected() {
            return Err(Errno::INVAL);
        }
        // SAFETY: the map was created for this type of key.
        (self.0).with(|map| unsafe { bpf::insert(map, &MapKey::from(key), 0) })
    }

    pub fn remove(&self, key: &FlowKey) -> Result<()> {
        // SAFETY: as above.
        match (self.0).with(|map| unsafe { bpf::delete(map, &MapKey::from(key)) }) {
            Err(Errno::NOENT) => Ok(()),
            outcome => outcome,
        }
    }
}
