//! The records of sockets and rings.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::format::{encode_address, encode_route, kind, record};
use super::store::{Slot, Store, add_alone};
use super::{Counter, Path, Protocol, Reason, RingCounter, SocketCounter};
use crate::sys::per_process::Incarnation;

/// A record in use. It is not mapped in a forked child, which may only drop it.
struct Lease {
    slot: Slot,
    store: &'static Store,
    owner: Incarnation,
}

impl Lease {
    /// The kind is written last, so that readers do not see a half-made record.
    fn new(store: &'static Store, kind: u64, fields: &[(usize, u64)]) -> Self {
        let lease = Self {
            slot: store.take(),
            store,
            owner: Incarnation::current(),
        };
        for &(position, value) in fields {
            lease.set(position, value);
        }
        lease.set(record::KIND, kind);
        lease
    }

    fn set(&self, position: usize, value: u64) {
        self.slot.record.0[position].store(value, Release);
    }

    #[inline]
    fn counter(&self, counter: impl Counter) -> &AtomicU64 {
        &self.slot.record.0[record::COUNTERS + counter.index()]
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.store.release(self.slot);
        }
    }
}

/// What `accel stats` shows of one socket. A forked child may only drop one that it inherits.
pub struct SocketStats(Lease);

impl SocketStats {
    /// Lists a socket that is on the kernel for `reason`.
    pub fn open(fd: RawFd, protocol: Protocol, reason: Reason) -> Self {
        let fields = [
            (record::SOCKET_FD, fd as u64),
            (record::SOCKET_PROTOCOL, protocol as u64),
            (record::ROUTE, encode_route(Path::Kernel, Some(reason))),
        ];
        Self(Lease::new(Store::published(), kind::SOCKET, &fields))
    }

    pub fn set_fd(&self, fd: RawFd) {
        self.0.set(record::SOCKET_FD, fd as u64);
    }

    pub fn set_addresses(&self, local: Option<SocketAddr>, peer: Option<SocketAddr>) {
        self.set_address(record::SOCKET_LOCAL, local);
        self.set_address(record::SOCKET_PEER, peer);
    }

    /// Goes backwards, because the first word says whether there is an address.
    fn set_address(&self, positions: Range<usize>, address: Option<SocketAddr>) {
        for (position, value) in positions.zip(encode_address(address)).rev() {
            self.0.set(position, value);
        }
    }

    pub fn set_on_kernel(&self, reason: Reason) {
        let route = encode_route(Path::Kernel, Some(reason));
        self.0.set(record::ROUTE, route);
    }

    pub fn set_on_ring(&self, path: Path) {
        self.0.set(record::ROUTE, encode_route(path, None));
    }

    /// Callers hold the socket's lock: two threads adding to one counter at once could lose a count.
    #[inline]
    pub fn add(&self, counter: SocketCounter, n: u64) {
        add_alone(self.0.counter(counter), n);
    }
}

/// What `accel stats` shows of one ring. Clones share the record, so that a sender can count
/// without the ring's lock. A forked child may only drop one that it inherits.
#[derive(Clone)]
pub struct RingStats(Arc<Lease>);

impl RingStats {
    /// `partner_pid` is 0 if the ring has no partner process.
    pub fn open(path: Path, partner_pid: u32) -> Self {
        Self::open_in(Store::published(), path, partner_pid)
    }

    fn open_in(store: &'static Store, path: Path, partner_pid: u32) -> Self {
        let fields = [
            (record::ROUTE, encode_route(path, None)),
            (record::RING_PARTNER_PID, partner_pid.into()),
        ];
        Self(Arc::new(Lease::new(store, kind::RING, &fields)))
    }

    /// Adds to a counter, from any thread.
    #[inline]
    pub fn add(&self, counter: RingCounter, n: u64) {
        self.0.counter(counter).fetch_add(n, Relaxed);
    }

    /// A cheaper [`Self::add`], for a counter that one thread at a time adds to.
    #[inline]
    pub fn add_alone(&self, counter: RingCounter, n: u64) {
        add_alone(self.0.counter(counter), n);
    }
}

#[cfg(test)]
impl RingStats {
    /// A record that leaves no file behind.
    pub fn unpublished() -> Self {
        Self::open_in(Box::leak(Box::default()), Path::Local, 0)
    }

    pub fn get(&self, counter: RingCounter) -> u64 {
        self.0.counter(counter).load(Relaxed)
    }
}
