//! What one process has published. The fields are those of the JSON output: only add to them.

use std::marker::PhantomData;
use std::net::SocketAddr;

use serde::{Serialize, Serializer};
use serde_json::Value;
use sockaccel_core::stats::{Counter, ProcessCounter, RingCounter, SocketCounter};

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub uid: u32,
    pub command: String,
    #[serde(flatten)]
    pub counters: Counters<ProcessCounter>,
    pub unlisted: u64,
    pub closed: ClosedSockets,
    pub closed_rings: ClosedRings,
    pub sockets: Vec<Socket>,
    pub rings: Vec<Ring>,
}

#[derive(Serialize)]
pub struct Socket {
    pub fd: i32,
    pub protocol: &'static str,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub path: &'static str,
    pub reason: Option<&'static str>,
    pub reason_code: Option<&'static str>,
    #[serde(flatten)]
    pub counters: Counters<SocketCounter>,
}

#[derive(Serialize)]
pub struct Ring {
    pub path: &'static str,
    pub partner_pid: Option<u32>,
    #[serde(flatten)]
    pub counters: Counters<RingCounter>,
}

#[derive(Serialize)]
pub struct ClosedSockets {
    pub sockets: u64,
    #[serde(flatten)]
    pub counters: Counters<SocketCounter>,
}

#[derive(Serialize)]
pub struct ClosedRings {
    pub rings: u64,
    #[serde(flatten)]
    pub counters: Counters<RingCounter>,
}

/// A value for each counter of a set.
pub struct Counters<C>(Box<[u64]>, PhantomData<C>);

impl<C: Counter> Counters<C> {
    /// An older library has fewer counters than we know, and a newer one more.
    pub fn new(words: &[u64]) -> Self {
        let values = (0..C::ALL.len()).map(|index| words.get(index).copied().unwrap_or(0));
        Self(values.collect(), PhantomData)
    }

    pub fn get(&self, counter: C) -> u64 {
        self.0[counter.index()]
    }
}

impl<C: Counter> Serialize for Counters<C> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = Value::Null;
        for &counter in C::ALL {
            let keys = counter.name().split('.');
            *keys.fold(&mut object, |parent, key| &mut parent[key]) = self.get(counter).into();
        }
        object.serialize(serializer)
    }
}
