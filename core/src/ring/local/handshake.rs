//! One end's part in pairing a flow: whom it believes, and the hello, the offer and the join.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustix::net::SocketAddrUnix;

use super::channel::LocalChannel;
use super::foreign::Foreign;
use super::introduction::Introduced;
use super::message::Message;
use super::partner::{LocalRing, Partner};
use super::redirection::{Redirection, Tracking};
use super::{identity, redirect_target, registry};
use crate::guardian::contact;
use crate::proto::{FlowKey, Protocol};
use crate::ring::FlowOwner;
use crate::ring::channel::{MIN_CAPACITY, fitting_capacity, largest_capacity};
use crate::shm::PROTOCOL_VERSION;
use crate::shm::arena::{Arena, Slot};
use crate::shm::doorbell::{ProcessToken, allow_descriptors};
use crate::shm::neutral::NeutralDoorbells;
use crate::shm::queues::Queues;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::PrivateFd;
use crate::sys::sock_diag::{self, SocketOwner};
use crate::sys::{Errno, Result, proc};

/// How we know who has the flow's other socket.
pub(super) enum OtherEnd {
    /// Its addresses mirror ours.
    Mirror,
    /// It has connected to another address, and NAT has brought it to us.
    Redirected(Box<Redirection>),
    /// NAT may have brought us to it, if connection tracking follows the flow. Or it is in another
    /// network namespace, and the guardian has yet to say.
    Unknown {
        is_tracked: bool,
    },
    /// It says that NAT has brought us to it.
    RedirectTarget,
    Introduced(Introduced),
}

pub(super) struct Handshake {
    pub key: FlowKey,
    pub other_end: OtherEnd,
    remote: SocketAddr,
    inode: u64,
    pub capacity: usize,
    /// For the arena, if we are to make it.
    pub slots: usize,
    owner: Arc<dyn FlowOwner>,
}

impl Handshake {
    pub fn new(
        socket: KernelSocket,
        key: FlowKey,
        capacity: usize,
        owner: Arc<dyn FlowOwner>,
    ) -> Result<Self> {
        Ok(Self {
            key,
            other_end: OtherEnd::Unknown { is_tracked: false },
            remote: key.remote().ok_or(Errno::NOTCONN)?,
            inode: socket.inode()?,
            capacity: fitting_capacity(key.protocol(), capacity),
            slots: 1,
            owner,
        })
    }

    /// Fails with ENOTCONN if this network namespace does not show it.
    pub fn find_other_end(&mut self, socket: KernelSocket) -> Result<()> {
        let ends @ [local, remote] = [self.key.local(), self.remote];
        // A socket from another network namespace could have a namesake in this one.
        if identity::receiver(self.key.protocol(), local, remote)?.inode != self.inode {
            return Err(Errno::NOTCONN);
        }
        let tracking = match self.key.protocol() {
            Protocol::Tcp => Tracking::of(socket, ends),
            Protocol::Udp => Tracking::Direct,
        };
        if let Tracking::Redirected(original) = tracking {
            let redirection = Redirection::find(ends, original).ok_or(Errno::NOTCONN)?;
            self.other_end = OtherEnd::Redirected(redirection.into());
        } else {
            let is_tracked = tracking == Tracking::Outgoing;
            self.other_end = OtherEnd::Unknown { is_tracked };
            identity::peer_owner(&self.key)?;
            self.other_end = OtherEnd::Mirror;
        }
        Ok(())
    }

    /// Where the two ends of one network namespace meet.
    pub fn name(&self) -> Result<SocketAddrUnix> {
        let ends = match &self.other_end {
            OtherEnd::Redirected(redirection) => redirection.client,
            _ => [self.key.local(), self.remote],
        };
        let mut ends = ends.map(|end| match end.ip() {
            IpAddr::V4(v4) => format!("{v4}:{}", end.port()),
            IpAddr::V6(v6) => format!("{:x}:{}", v6.to_bits(), end.port()),
        });
        ends.sort();
        let (protocol, [low, high]) = (self.key.protocol().name(), ends);
        let name = format!("sockaccel/{PROTOCOL_VERSION}/{protocol}/{low}-{high}");
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }

    pub fn say_hello(&self, connection: Foreign) -> Result<Foreign> {
        if !matches!(self.other_end, OtherEnd::Introduced(_)) {
            self.check_credentials(&connection, None)?;
        }
        allow_descriptors(&connection, true);
        self.message(self.capacity, 0, 0).send(&connection, &[])?;
        Ok(connection)
    }

    fn message(&self, capacity: usize, ring_id: u64, ring_side: usize) -> Message {
        Message {
            version: PROTOCOL_VERSION.into(),
            token: ProcessToken::own().0,
            inode: self.inode,
            capacity: capacity as u64,
            ring_id,
            ring_side: ring_side as u64,
        }
    }

    /// Checks that the other process runs as the user who owns the other end of the flow, and
    /// returns its pid and that socket. `hello` is what it has said, if anything.
    fn check_credentials(
        &self,
        connection: &PrivateFd,
        hello: Option<&Message>,
    ) -> Result<(u32, SocketOwner)> {
        let (pid, uid) = connection.with_socket(KernelSocket::peer_credentials)?;
        let peer = match (&self.other_end, hello) {
            (OtherEnd::Redirected(it), _) => {
                sock_diag::tcp_socket(it.client).map(|client| client.owner)
            }
            (OtherEnd::RedirectTarget, Some(hello)) => Some(redirect_target::server_of(
                [self.key.local(), self.remote],
                hello.inode,
            )?),
            _ => identity::peer_owner(&self.key).ok(),
        };
        let peer = peer.ok_or(Errno::CONNRESET)?;
        let owns_peer = peer.inode != 0 && peer.uid == uid && proc::names_one_user(uid);
        owns_peer.then_some((pid, peer)).ok_or(Errno::PERM)
    }

    /// Takes the other end's message, once it can be told whether that is the other end.
    fn hear(&mut self, connection: &PrivateFd) -> Result<(Partner, Message, Vec<Foreign>)> {
        if let OtherEnd::Redirected(redirection) = &mut self.other_end {
            redirection.prove()?;
        }
        let (message, attached) = Message::receive(connection)?;
        let (uid, pid, inode, namespaces) = match &self.other_end {
            OtherEnd::Introduced(Introduced {
                introduction: it, ..
            }) => (
                it.uid,
                it.pid,
                message.inode,
                Some([it.namespace, it.neutral_namespace]),
            ),
            _ => {
                let (pid, SocketOwner { uid, inode }) =
                    self.check_credentials(connection, Some(&message))?;
                (uid, pid, inode, None)
            }
        };
        let is_sound = message.version == u64::from(PROTOCOL_VERSION)
            && message.inode == inode
            && message.capacity.is_power_of_two()
            && message.capacity >= MIN_CAPACITY as u64;
        let token = ProcessToken(message.token);
        let partner = Partner {
            uid,
            pid,
            token,
            namespaces,
        };
        is_sound
            .then_some((partner, message, attached))
            .ok_or(Errno::PROTO)
    }

    fn neutral_doorbells(&self) -> Option<Arc<NeutralDoorbells>> {
        match &self.other_end {
            OtherEnd::Introduced(introduced) => Some(Arc::clone(&introduced.doorbells)),
            _ => None,
        }
    }

    fn create_ring(&mut self, partner: Partner) -> Result<LocalRing> {
        let control = match &mut self.other_end {
            OtherEnd::Introduced(introduced) => introduced.control.take().ok_or(Errno::PROTO)?,
            _ => contact::pair()?,
        };
        LocalRing::create(partner, self.neutral_doorbells(), control)
    }

    fn agree_on(&self, capacity: usize) -> usize {
        match self.key.protocol() {
            Protocol::Tcp => self.capacity.min(capacity),
            Protocol::Udp => largest_capacity(Protocol::Udp).min(self.capacity.max(capacity)),
        }
    }

    pub fn offer(&mut self, connection: &PrivateFd) -> Result<LocalChannel> {
        let (partner, hello, _) = self.hear(connection)?;
        let ring =
            registry::find_ring(|ring| ring.partner == partner, || self.create_ring(partner))?;
        let capacity = self.agree_on(hello.capacity as usize);
        let len = Queues::memory_bytes(self.key.protocol(), capacity);
        let (memory, slot) = Arena::create(len, self.slots, ring.side)?;
        let offer = self.message(capacity, ring.id, 1 - ring.side);
        let invitation = ring.invitation();
        let channel = self.channel_in(ring, slot, capacity)?;
        let mut attached = vec![&memory];
        attached.extend(invitation.as_deref().into_iter().flatten());
        offer.send(connection, &attached)?;
        Ok(channel)
    }

    pub fn join(&mut self, connection: &PrivateFd) -> Result<LocalChannel> {
        let (partner, offer, mut attached) = self.hear(connection)?;
        if attached.is_empty() || self.agree_on(offer.capacity as usize) as u64 != offer.capacity {
            return Err(Errno::PROTO);
        }
        let memory = attached.remove(0);
        let wanted = (partner, offer.ring_id, offer.ring_side as usize);
        let ring = registry::find_ring(
            |ring| (ring.partner, ring.id, ring.side) == wanted,
            // Without an invitation, the offer is for a ring that we have closed as idle.
            || {
                let invitation = attached.try_into().map_err(|_| Errno::PIPE)?;
                LocalRing::join(offer.ring_id, partner, self.neutral_doorbells(), invitation)
            },
        )?;
        let capacity = offer.capacity as usize;
        let len = Queues::memory_bytes(self.key.protocol(), capacity);
        let slot = Arena::open(&memory, len, ring.side)?;
        self.channel_in(ring, slot, capacity)
    }

    fn channel_in(
        &self,
        ring: Arc<LocalRing>,
        slot: Slot,
        capacity: usize,
    ) -> Result<LocalChannel> {
        if capacity != fitting_capacity(self.key.protocol(), capacity) {
            return Err(Errno::PROTO);
        }
        let queues = Queues::new(slot, self.key.protocol(), capacity);
        LocalChannel::join(ring, queues, self.key, Arc::clone(&self.owner))
    }
}
