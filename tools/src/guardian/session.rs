//! Serving one process, from its welcome to its death.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use sockaccel_core::guardian::message::{
    self, Answer, Attached, Failure, LARGEST_PACKET, Notice, Order, RdmaName, Reply, Request,
    Welcome,
};
use sockaccel_core::guardian::{NO_GUARDIAN, NO_PRIVILEGE, Repair, Tuple, door};
use sockaccel_core::handover::Sight;
use sockaccel_core::host::{Examiner, Marks};
use sockaccel_core::ring::xdp;
use sockaccel_core::sys::filters::{Cgroup, RuleNotices};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::private_fd::{PrivateFd, Registry};
use sockaccel_core::sys::{Errno, clock, network};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::grant::Grant;
use super::handoff::{self, Handoff, LONGEST_GRANT};
use super::rdma::RdmaRings;
use super::reset_peer::ResetQueue;
use super::rings::Rings;
use super::shared::Shared;
use super::sockets::GuardedSockets;

const SWEEP_GAP: Duration = Duration::from_millis(500);
const CGROUP_GAP: Duration = Duration::from_millis(250);

pub struct Session<'a> {
    sockets: GuardedSockets<'a>,
    /// After those, since finishing them can wait for a partner.
    rdma: RdmaRings<'a>,
    rings: Rings,
    shared: &'a Shared,
    grant: Grant,
    front: BorrowedFd<'a>,
    /// The generation of the rules that the process has heard of, and its sight of them.
    told: (u64, Sight),
    /// Whether the process's cgroup has filters, and when to ask again.
    has_filters: (bool, Instant),
    /// It has read that notice. Unread ones would crowd replies out.
    is_watching: bool,
    is_leaving: bool,
    /// With the tuples that it found vacant.
    last_sweep: (Instant, HashSet<Tuple>),
}

impl<'a> Session<'a> {
    pub fn new(
        shared: &'a Shared,
        grant: Grant,
        user: u32,
        front: BorrowedFd<'a>,
        resets: ResetQueue,
    ) -> Self {
        Self {
            rings: Rings::default(),
            sockets: GuardedSockets::new(shared, user, resets),
            rdma: RdmaRings::new(shared, user),
            shared,
            grant,
            front,
            told: (0, Sight::Unseen),
            has_filters: (false, Instant::now()),
            is_watching: true,
            is_leaving: false,
            last_sweep: (Instant::now(), HashSet::new()),
        }
    }

    pub fn serve(mut self, channel: BorrowedFd<'_>) {
        let Ok(bell) = self.shared.bell() else {
            return;
        };
        self.told = self.rules(channel);
        send(
            channel,
            Notice::Welcome(Welcome {
                lends: self.grant.lends(),
                sight: self.told.1,
            })
            .into(),
            &[],
        );
        let mut buffer = vec![0; size_of::<Request>() + LARGEST_PACKET];
        loop {
            self.tell_news(channel);
            let is_idle = self.sockets.is_empty() && self.rings.is_empty() && self.rdma.is_empty();
            if self.is_leaving && is_idle {
                return;
            }
            let mut entries = [channel, bell.event.as_fd()].map(handoff::watch);
            let limit = SWEEP_GAP.try_into().ok().filter(|_| !self.rings.is_empty());
            let _ = rustix::event::poll(&mut entries, limit.as_ref());
            self.sweep();
            if !entries[1].revents().is_empty() {
                let _ = rustix::io::read(&bell.event, &mut [0; 8]);
            }
            match handoff::take_message(channel, &mut buffer, entries[0].revents()) {
                // Two sessions that were given the ends of one pair would answer each other for ever.
                Ok(Some((len, _))) if len == size_of::<Reply>() => return,
                Ok(Some((len, attached))) => reply(
                    channel,
                    self.answer(buffer.get(..len).unwrap_or_default(), attached),
                ),
                Ok(None) => {}
                Err(_) => return,
            }
        }
    }

    /// A process can disconnect its socket and keep the rule. A rebuild does so only for a moment.
    fn sweep(&mut self) {
        if !self.rings.is_empty() && self.last_sweep.0.elapsed() >= SWEEP_GAP {
            let vacant = self.sockets.vacant();
            for &tuple in vacant.intersection(&self.last_sweep.1) {
                self.rings.remove_everywhere(tuple);
            }
            self.last_sweep = (Instant::now(), vacant);
        }
    }

    /// A process that relies on us keeps sending, so its cgroup needs no timer.
    fn rules(&mut self, channel: BorrowedFd<'_>) -> (u64, Sight) {
        let (rules, now) = (self.shared.news().rules, Instant::now());
        if now >= self.has_filters.1 {
            let process = KernelSocket(channel.as_raw_fd()).peer_credentials();
            let has_any = process.is_ok_and(|(pid, _)| Cgroup::of(pid).has_filters());
            self.has_filters = (has_any, now + CGROUP_GAP);
        }
        match self.has_filters.0 {
            true => (rules.generation, Sight::Unseen),
            false => (rules.generation, rules.sight),
        }
    }

    fn tell_news(&mut self, channel: BorrowedFd<'_>) {
        let (rules, news) = (self.rules(channel), self.shared.news());
        if self.is_watching && self.told != rules {
            (self.told, self.is_watching) = (rules, false);
            send(channel, Notice::Rules(rules.1).into(), &[]);
        }
        if std::mem::replace(&mut self.is_leaving, news.is_leaving) != news.is_leaving {
            send(channel, Notice::Leaving.into(), &[]);
        }
    }

    /// Checks one message, and does what it asks.
    pub fn answer(&mut self, message: &[u8], attached: Attached) -> Result<Answer, Failure> {
        let (request, packet) = Request::try_read_from_prefix(message).map_err(|_| Errno::PROTO)?;
        let (descriptors, has_packet, needs_grant) = match request.order {
            Order::Enrol => (2, false, false),
            Order::AddDoor | Order::EnrolControl => (2, true, false),
            Order::EnrolQueues => (1, true, false),
            Order::ReleaseQueues | Order::ReleaseControl => (0, true, false),
            Order::Release | Order::Watch | Order::FindProgram => (0, false, false),
            Order::TakeQueue | Order::CloseRing
                if self.rings.has((request.interface, request.ring)) =>
            {
                (0, false, false)
            }
            Order::OpenRing => (2, true, attached.is_empty()),
            // Only privilege or trust can have put a socket in repair mode.
            Order::Anchor | Order::Resume => (1, false, false),
            Order::ImportRing => (1, true, true),
            // Whoever has parked it may have dropped its privileges since, where no hook saw that.
            order if order.is_vital() && self.sockets.is_parked(request.tuple) => (0, false, false),
            Order::ProveSending => (0, true, true),
            order => (0, order == Order::Inject, true),
        };
        match request.order {
            _ if attached.len() > descriptors || !has_packet && !packet.is_empty() => {
                Err(Errno::PROTO.into())
            }
            // The process has gone on as if it had been refused.
            order if !order.only_undoes() && clock::since_epoch() > request.deadline => {
                Err(Errno::TIMEDOUT.into())
            }
            _ if needs_grant && !self.grant.lends() => Err(NO_PRIVILEGE.into()),
            Order::Enrol
            | Order::OpenRing
            | Order::ImportRing
            | Order::AddDoor
            | Order::EnrolControl
            | Order::EnrolQueues
                if self.is_leaving =>
            {
                Err(NO_GUARDIAN.into())
            }
            _ => self.carry_out(&request, packet, attached),
        }
    }

    fn carry_out(
        &mut self,
        request: &Request,
        packet: &[u8],
        attached: Attached,
    ) -> Result<Answer, Failure> {
        let (order, tuple, interface) = (request.order, request.tuple, request.interface);
        let place = (interface, request.ring);
        // The kernel leaves out descriptors for which there is no room.
        let mut attached = attached.into_iter();
        let mut file = || attached.next().ok_or(Errno::MFILE);
        let name = || RdmaName::read_from_bytes(packet).map_err(|_| Errno::PROTO);
        let Self { rings, sockets, .. } = self;
        // If we were killed with only repair mode gone, the rule would starve the kernel's socket.
        if order.repair_mode() == Some(false) {
            rings.remove_everywhere(tuple);
        }
        match order {
            Order::Enrol => sockets.enrol(tuple, file()?, file()?)?,
            Order::Resume => sockets.resume(tuple, file()?)?,
            Order::Release => {
                rings.remove_everywhere(tuple);
                sockets.release(tuple)?;
            }
            Order::RepairOn => sockets.set_repair(tuple, Repair::On)?,
            Order::RepairOff => sockets.set_repair(tuple, Repair::Off)?,
            Order::RepairOffWithoutProbe => sockets.set_repair(tuple, Repair::OffWithoutProbe)?,
            Order::DropInput => sockets.drop_input(tuple)?,
            Order::Anchor => sockets.anchor(tuple, file()?)?,
            Order::Rebind => sockets.rebind(tuple)?,
            Order::Reconnect => sockets.reconnect(tuple)?,
            Order::Inject => {
                // The connection that it would open is not the one that the rule was made for.
                if let Some(tuple) = Tuple::receiving(packet)
                    .filter(|&it| Tuple::is_handshake(packet) && !sockets.is_enrolled(it))
                {
                    rings.remove_everywhere(tuple);
                }
                sockets.inject(packet)?
            }
            Order::LendNotices => {
                let files = RuleNotices::lend()?;
                return Ok(Answer { value: 0, files });
            }
            Order::OpenRing => {
                let token = match file().is_ok_and(|it| xdp::is_proof_of_privilege(it.as_fd())) {
                    true => Some(xdp::Token(PrivateFd::open(file)?)),
                    false => None,
                };
                let means = token.as_ref().ok_or(&self.grant);
                return Ok(rings.open(&self.shared.attachments, place, means, packet == [1])?);
            }
            Order::FindProgram
                if self
                    .shared
                    .attachments
                    .is_on(&network::interface(interface)?) => {}
            Order::FindProgram => return Err(Errno::NOENT.into()),
            Order::ImportRing => rings.import(place, file()?, packet)?,
            Order::TakeQueue => return Ok(rings.take_queue(place)?),
            Order::CloseRing => rings.close(place)?,
            Order::InstallRule if sockets.is_enrolled(tuple) => rings.install(place, tuple)?,
            Order::InstallRule => return Err(Errno::PERM.into()),
            Order::RemoveRule => rings.remove(place, tuple)?,
            Order::ProveSending | Order::Prove | Order::Keep => {
                return self.examine(request, packet);
            }
            Order::Watch => self.is_watching = true,
            Order::AddDoor => self.add_door(packet, file()?, file()?)?,
            Order::EnrolControl => self.rdma.enrol(name()?.ring, file()?, file()?)?,
            Order::EnrolQueues => self.rdma.enrol_flow(name()?, tuple, file()?)?,
            Order::ReleaseQueues => self.rdma.release_flow(name()?)?,
            Order::ReleaseControl => self.rdma.release(name()?.ring)?,
        }
        Ok(Answer::default())
    }

    fn examine(
        &self,
        &Request {
            order,
            tuple,
            interface,
            ..
        }: &Request,
        packet: &[u8],
    ) -> Result<Answer, Failure> {
        if order != Order::Keep {
            Examiner::check_policies(tuple)?;
        }
        let entry = Examiner::keep(tuple)?;
        if order == Order::ProveSending {
            let marks = Marks::read_from_bytes(packet).map_err(|_| Errno::PROTO)?;
            self.shared
                .examiner
                .lock()
                .check_departure(tuple, interface, marks)?;
        }
        if order != Order::Keep && entry.is_none() {
            self.shared.examiner.lock().check_zones(tuple)?;
        }
        let value = entry.map_or(0, |entry| entry.encode());
        Ok(Answer {
            value,
            files: Vec::new(),
        })
    }

    fn add_door(&self, grant: &[u8], door: OwnedFd, proof: OwnedFd) -> Result<(), Errno> {
        if !Grant::is_proof(proof.as_fd()) {
            return Err(Errno::PERM);
        }
        match serde_json::from_slice(grant) {
            Ok(parsed)
                if grant.len() <= LONGEST_GRANT
                    && door::is_packet_socket(KernelSocket(door.as_raw_fd())) =>
            {
                Handoff::Door(parsed).deliver(self.front, &[door.as_fd()])
            }
            _ => Err(Errno::PROTO),
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.sockets.rebuild_all();
        // The answers to its last segments have to reach the kernel.
        self.rings.remove_all_rules();
    }
}

fn reply(channel: BorrowedFd<'_>, outcome: Result<Answer, Failure>) {
    let (reply, files) = match outcome {
        Ok(Answer { value, files }) => (Reply::new(Ok(value)), files),
        Err(failure) => (Reply::new(Err(failure)), Vec::new()),
    };
    let registry = (!files.is_empty()).then(Registry::lock);
    let attached =
        Vec::from_iter((files.iter()).filter_map(|file| registry.as_ref()?.borrow(file).ok()));
    send(channel, reply, &attached);
}

/// A process that leaves its replies unread loses them.
fn send(channel: BorrowedFd<'_>, reply: Reply, attached: &[BorrowedFd<'_>]) {
    let _ = message::send(channel, [reply.as_bytes(), &[]], attached);
}
