//! The records of sockets, rings, sinks, memberships and epoll sets.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::format::{decode_route, encode_route, kind, record};
use super::record_handle::RecordHandle;
use super::store::{Store, add_alone};
use super::{Path, Reason, RingCounter, SocketCounter, Summary, WaitCounter};
use crate::proto::{FlowKey, Protocol};

/// What `accel stats` shows of one socket. A forked child may only drop one that it inherits.
pub struct SocketStats(RecordHandle);

impl SocketStats {
    /// Lists a socket that is on the kernel for `reason`.
    pub fn open(fd: RawFd, protocol: Protocol, reason: Reason) -> Self {
        let route = encode_route(Path::Kernel, Some(reason));
        let fields = [
            (record::SOCKET_FD, fd as u64),
            (record::SOCKET_PROTOCOL, protocol as u64),
            (record::ROUTE, route),
            (record::SOCKET_OUTCOME, route),
        ];
        Self(RecordHandle::new(Store::published(), kind::SOCKET, &fields))
    }

    pub fn set_fd(&self, fd: RawFd) {
        self.0.set(record::SOCKET_FD, fd as u64);
    }

    pub fn set_addresses(&self, local: Option<SocketAddr>, peer: Option<SocketAddr>) {
        self.0.set_address(record::SOCKET_LOCAL, local);
        self.0.set_address(record::SOCKET_PEER, peer);
    }

    /// Gives it the number by which its sinks and memberships name it.
    pub fn numbered(self, number: usize) -> Self {
        self.0.set(record::SOCKET_NUMBER, number as u64);
        self
    }

    pub fn set_on_kernel(&self, reason: Reason) {
        let words = self.0.copy();
        let socket = Summary(&words);
        self.0.book(socket);
        self.0
            .set(record::ROUTE, encode_route(Path::Kernel, Some(reason)));
        self.set_queues(0, 0);
        let (path, earlier) = decode_route(words[record::SOCKET_OUTCOME]);
        let path = Path::from_code(path).unwrap_or(Path::Kernel);
        let is_ending = weight(reason) == 0 || reason == Reason::PeerGaveBack;
        if is_ending && socket.outcome() == encode_route(path, Some(Reason::PartlyBorrowed)) {
            self.0.set(record::SOCKET_OUTCOME, socket.outcome());
        } else if Reason::from_code(earlier).map_or(0, weight).max(1) <= weight(reason) {
            (self.0).set(record::SOCKET_OUTCOME, encode_route(path, Some(reason)));
        }
    }

    /// Names the option or call behind `reason`.
    pub fn set_cause(&self, reason: Reason, cause: &str) {
        self.0.set(record::SOCKET_CAUSE_OF, 0);
        self.0.set_text(record::SOCKET_CAUSE, cause);
        self.0.set(record::SOCKET_CAUSE_OF, reason as u64);
    }

    pub fn set_on_ring(&self, path: Path) {
        let words = self.0.copy();
        let socket = Summary(&words);
        self.0.book(socket);
        for (position, bytes) in record::SOCKET_OLD_BYTES.into_iter().zip(socket.bytes()) {
            self.0.set(position, bytes);
        }
        self.0.set(record::SOCKET_OLD_CALLS, socket.kernel_calls());
        self.0.set(record::SOCKET_CAUSE_OF, 0);
        self.0.set(record::ROUTE, encode_route(path, None));
        self.0.set(record::SOCKET_OUTCOME, encode_route(path, None));
    }

    /// Called about once a second on a ring, so that the path that is shown follows the traffic.
    /// A quiet socket keeps its proportions.
    pub fn age(&self) {
        const ENOUGH_TO_JUDGE: u64 = 16 << 10;
        let words = self.0.copy();
        let (all, recent) = (Summary(&words).bytes(), Summary(&words).recent_bytes());
        if recent.iter().any(|&bytes| bytes > ENOUGH_TO_JUDGE) {
            for way in [0, 1] {
                self.0
                    .set(record::SOCKET_OLD_BYTES[way], all[way] - recent[way] / 4);
            }
        }
    }

    /// The bytes that wait on its ring, each way.
    pub fn set_queues(&self, receive: usize, send: usize) {
        self.0.set(record::SOCKET_RECEIVE_QUEUE, receive as u64);
        self.0.set(record::SOCKET_SEND_QUEUE, send as u64);
    }

    pub fn serial(&self) -> u64 {
        self.0.serial()
    }

    pub fn get(&self, counter: SocketCounter) -> u64 {
        self.0.counter(counter).load(Relaxed)
    }

    /// Callers hold the socket's lock: two threads adding to one counter at once could lose a count.
    #[inline]
    pub fn add(&self, counter: SocketCounter, n: u64) {
        add_alone(self.0.counter(counter), n);
    }
}

/// How much a reason says of a socket's whole life. Every flow ends, and a step on the way to a
/// ring must not hide why the last try failed.
fn weight(reason: Reason) -> u8 {
    match reason {
        Reason::Closing | Reason::ProcessChange | Reason::PeerDied => 0,
        Reason::NotConnected | Reason::NotBusy | Reason::Pairing | Reason::RingStarting => 1,
        _ => 2,
    }
}

/// What `accel stats` shows of one ring. Clones share the record, so that a sender can count
/// without the ring's lock. A forked child may only drop one that it inherits.
#[derive(Clone)]
pub struct RingStats(Arc<RecordHandle>);

impl RingStats {
    /// `partner_pid` is 0 if the ring has no partner process.
    pub fn open(path: Path, partner_pid: u32) -> Self {
        Self::open_in(Store::published(), path, partner_pid)
    }

    /// A record that leaves no file behind.
    pub fn unpublished() -> Self {
        Self::open_in(Box::leak(Box::default()), Path::Local, 0)
    }

    fn open_in(store: &'static Store, path: Path, partner_pid: u32) -> Self {
        let fields = [
            (record::ROUTE, encode_route(path, None)),
            (record::RING_PARTNER_PID, partner_pid.into()),
        ];
        Self(Arc::new(RecordHandle::new(store, kind::RING, &fields)))
    }

    pub fn on_interface(self, name: &str) -> Self {
        self.0.set_text(record::RING_INTERFACE, name);
        self
    }

    /// Lists a sink of the socket with the number `owner`, under the steering rule with `tag`.
    pub fn list_sink(&self, owner: usize, tag: usize, key: &FlowKey) -> Listing {
        let fields = [
            (record::OWNER, owner as u64),
            (record::SINK_RING, self.0.serial()),
            (record::SINK_TAG, tag as u64),
            (record::SINK_PROTOCOL, key.protocol() as u64),
        ];
        let handle = RecordHandle::unseen(self.0.store(), &fields);
        handle.set_address(record::SINK_LOCAL, Some(key.local()));
        handle.set_address(record::SINK_REMOTE, key.remote());
        Listing::of(handle, kind::SINK)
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

/// Keeps something that has no counters listed, until it is dropped.
pub struct Listing {
    _lease: RecordHandle,
}

impl Listing {
    fn of(handle: RecordHandle, kind: u64) -> Self {
        handle.set(record::KIND, kind);
        Self { _lease: handle }
    }

    /// Lists the socket with the number `owner` as a member of `group`.
    pub fn membership(owner: usize, group: IpAddr, source: Option<IpAddr>) -> Self {
        let handle = RecordHandle::unseen(Store::published(), &[(record::OWNER, owner as u64)]);
        handle.set_address(record::MEMBERSHIP_GROUP, Some((group, 0).into()));
        handle.set_address(record::MEMBERSHIP_SOURCE, source.map(|ip| (ip, 0).into()));
        Self::of(handle, kind::MEMBERSHIP)
    }
}

/// What `accel stats` shows of one epoll set. Callers hold the set's lock.
pub struct WaitSetStats(RecordHandle);

impl WaitSetStats {
    pub fn open(fd: RawFd) -> Self {
        let fields = [(record::WAIT_SET_FD, fd as u64)];
        Self(RecordHandle::new(
            Store::published(),
            kind::WAIT_SET,
            &fields,
        ))
    }

    /// `members` is how many borrowed sockets it holds.
    pub fn describe(&self, fd: RawFd, members: usize) {
        self.0.set(record::WAIT_SET_FD, fd as u64);
        self.0.set(record::WAIT_SET_MEMBERS, members as u64);
    }

    #[inline]
    pub fn count(&self, counter: WaitCounter) {
        add_alone(self.0.counter(counter), 1);
    }
}

#[cfg(test)]
impl RingStats {
    pub fn get(&self, counter: RingCounter) -> u64 {
        self.0.counter(counter).load(Relaxed)
    }
}
