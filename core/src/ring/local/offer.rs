//! Pairing with no handshake, between processes that have just had one.
//!
//! The client offers a slot in each arena that it has for the port, since it cannot know which
//! process will accept the connection. The server joins the one that it finds. Each end believes the
//! other only if sock_diag shows that the socket which it names is the peer, and is its user's.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use smallvec::SmallVec;

use super::channel::LocalChannel;
use super::meetings::{self, Meeting, Offered, PortRole};
use super::partner::LocalRing;
use super::redirection::Tracking;
use super::registry;
use crate::proto::{FlowKey, Protocol};
use crate::ring::FlowOwner;
use crate::ring::channel::fitting_capacity;
use crate::shm::arena::{Sighting, Slot};
use crate::shm::queues::Queues;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::lock;
use crate::sys::sock_diag::{Inquirer, SocketOwner};

const MOST_PARTNERS: usize = 4;
/// An offer needs this much of its meeting's term to be answered in.
const TIME_TO_ANSWER: Duration = Duration::from_millis(20);

/// What a connection brings to its channel.
pub struct Candidate {
    pub socket: KernelSocket,
    pub key: FlowKey,
    pub capacity: usize,
    pub owner: Arc<dyn FlowOwner>,
}

impl Candidate {
    fn suits(&self, meeting: &Meeting) -> bool {
        fitting_capacity(Protocol::Tcp, self.capacity) == meeting.wanted_capacity
    }

    fn join(&self, ring: Arc<LocalRing>, queues: Queues) -> Option<LocalChannel> {
        LocalChannel::join(ring, queues, self.key, Arc::clone(&self.owner)).ok()
    }
}

/// A client's.
pub struct Offers(Arc<Offered>);

impl Offers {
    /// Asks for the `candidate` only if there is a slot for it.
    pub fn make(service: PortRole, candidate: impl FnOnce() -> Option<Candidate>) -> Option<Self> {
        let slots = reserve(service);
        let candidate = (!slots.is_empty()).then(candidate)??;
        let (port, inode) = (candidate.key.local().port(), candidate.socket.inode().ok()?);
        let offer = |(meeting, slot): (Meeting, Slot)| {
            let ring = registry::keep_open(&meeting.ring).filter(|_| candidate.suits(&meeting))?;
            let channel = candidate.join(ring, Queues::renewed(slot, meeting.capacity))?;
            channel.transport.queues.slot().offer(port, inode);
            Some((channel, meeting.until))
        };
        let made = Vec::from_iter(slots.into_iter().filter_map(offer));
        let offered = (!made.is_empty()).then(|| Arc::new(Offered::new(made)))?;
        meetings::with(|meetings| meetings.watch(&offered));
        Some(Self(offered))
    }

    /// Gives `None` if they have lapsed, or whoever has joined does not have the peer's socket.
    pub fn answer(&self, socket: KernelSocket) -> Poll<Option<LocalChannel>> {
        let mut offered = lock(&self.0);
        let Some(index) = offered.iter().position(|it| it.0.has_partner_joined()) else {
            return match offered.is_empty() {
                true => Poll::Ready(None),
                false => Poll::Pending,
            };
        };
        let (channel, until) = offered.swap_remove(index);
        drop(offered);
        let (ring, slot) = (&channel.transport.ring, channel.transport.queues.slot());
        match Moment::now() < until && has_peer(ring, slot.partners_inode(), socket, channel.key())
        {
            true => Poll::Ready(Some(channel)),
            false => Poll::Ready(None),
        }
    }
}

/// One for each partner.
fn reserve(service: PortRole) -> SmallVec<[(Meeting, Slot); MOST_PARTNERS]> {
    let mut slots = SmallVec::<[(Meeting, Slot); MOST_PARTNERS]>::new();
    meetings::with(|meetings| {
        for meeting in meetings.of(service, Moment::now() + TIME_TO_ANSWER) {
            let is_new = slots.iter().all(|(it, _)| !it.ring.ptr_eq(&meeting.ring));
            if is_new && slots.len() < MOST_PARTNERS {
                slots.extend(meeting.arena.reserve().map(|slot| (meeting.clone(), slot)));
            }
        }
    });
    slots
}

/// A client's offer, as the server has found it.
pub struct Offer(Meeting, Sighting);

impl Offer {
    /// It makes no system call.
    pub fn find(service: PortRole, client_port: u16) -> Option<Self> {
        meetings::with(|meetings| {
            (meetings.of(service, Moment::now()))
                .find_map(|it| Some((it, it.arena.find_offer(client_port)?)))
                .map(|(meeting, sighting)| Self(meeting.clone(), sighting))
        })
    }

    pub fn accept(self, candidate: &Candidate) -> Option<LocalChannel> {
        let (Self(meeting, sighting), socket) = (self, candidate.socket);
        let ring = registry::keep_open(&meeting.ring).filter(|_| candidate.suits(&meeting))?;
        let inode = socket.inode().ok()?;
        has_peer(&ring, sighting.inode, socket, &candidate.key).then_some(())?;
        let slot = meetings::with(|_| meeting.arena.accept(sighting, inode))?;
        candidate.join(ring, Queues::new(slot, Protocol::Tcp, meeting.capacity))
    }
}

/// Whether the socket with this inode is the peer of ours, with no NAT between, and the partner's.
fn has_peer(ring: &LocalRing, inode: u64, socket: KernelSocket, key: &FlowKey) -> bool {
    let (local, Some(remote)) = (key.local(), key.remote()) else {
        return false;
    };
    let kept = meetings::with(|meetings| meetings.inquirer.take());
    let Some(mut inquirer) = kept.or_else(|| Inquirer::open().ok()) else {
        return false;
    };
    let uid = ring.partner.uid;
    let has_it = inode != 0
        && inquirer.shares_namespace_with(socket)
        && !matches!(
            Tracking::of(socket, [local, remote]),
            Tracking::Redirected(_)
        )
        && inquirer.owner(remote, local) == Ok(Some(SocketOwner { uid, inode }));
    // After a failure it may be closed, or in a namespace that the process has left.
    if has_it {
        let _other = meetings::with(|meetings| meetings.keep(inquirer));
    }
    has_it
}
