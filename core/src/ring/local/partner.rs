//! The ring that joins this process to one partner process.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType};

use crate::ring::Responsiveness;
use crate::ring::flows::Flows;
use crate::ring::local::foreign::{self, Foreign};
use crate::shm::doorbell::{self, Doorbell, ProcessToken};
use crate::shm::futex_wait::FutexWord;
use crate::shm::mailbox::{Mailbox, WaiterSlot};
use crate::shm::mapped::{Mapped, RingMemory};
use crate::shm::neutral::NeutralDoorbells;
use crate::stats::{Path, RingCounter, RingStats};
use crate::sys::fault::{self, Step};
use crate::sys::mapping::create_sealed;
use crate::sys::private_fd::PrivateFd;
use crate::sys::robust_futex::RobustFutexes;
use crate::sys::{Errno, Result, lock};

/// The messages of the control socket. Its end of file says that the partner is gone.
#[derive(Clone, Copy)]
enum Notice {
    Joined = 1,
    Event = 2,
    /// A doorbell could not be rung.
    WakeEveryone = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Partner {
    pub uid: u32,
    pub pid: u32,
    pub token: ProcessToken,
    /// Its network namespace and the neutral one, if the guardian has introduced it.
    pub namespaces: Option<[u64; 2]>,
}

/// What the partner needs in order to join: the memory, and its end of the control socket.
pub(super) type Invitation = [PrivateFd; 2];

pub struct LocalRing {
    /// The same in both processes.
    pub(super) id: u64,
    /// 0 in the process that made the ring, 1 in the other.
    pub(in crate::ring) side: usize,
    pub(super) partner: Partner,
    pub(super) own_token: ProcessToken,
    memory: Mapped<RingMemory>,
    control: Foreign,
    pub(in crate::ring) neutral: Option<Arc<NeutralDoorbells>>,
    invitation: Mutex<Option<Arc<Invitation>>>,
    death_reported: AtomicBool,
    pub(super) responsiveness: Responsiveness,
    pub(in crate::ring) flows: Flows,
    stats: RingStats,
}

impl LocalRing {
    /// The pair of sockets is for its notices.
    pub(super) fn create(
        partner: Partner,
        neutral: Option<Arc<NeutralDoorbells>>,
        [ours, theirs]: [PrivateFd; 2],
    ) -> Result<Self> {
        let memory = create_sealed("sockaccel-ring", Mapped::<RingMemory>::BYTES)?;
        let ours = Foreign::connection(ours);
        doorbell::allow_descriptors(&ours, false);
        let ring = Self::new((doorbell::random(), 0), partner, neutral, &memory, ours)?;
        *lock(&ring.invitation) = Some(Arc::new([memory, theirs]));
        Ok(ring)
    }

    pub(super) fn join(
        id: u64,
        partner: Partner,
        neutral: Option<Arc<NeutralDoorbells>>,
        [memory, control]: [Foreign; 2],
    ) -> Result<Self> {
        // Another kind could poll as readable for ever, and have nothing to read.
        let kind = |fd: std::os::fd::BorrowedFd<'_>| Ok((socket_domain(fd)?, socket_type(fd)?));
        if control.with(kind) != Ok((AddressFamily::UNIX, SocketType::SEQPACKET)) {
            return Err(Errno::PROTO);
        }
        let ring = Self::new((id, 1), partner, neutral, &memory, control)?;
        ring.notify(Notice::Joined);
        Ok(ring)
    }

    fn new(
        (id, side): (u64, usize),
        partner: Partner,
        neutral: Option<Arc<NeutralDoorbells>>,
        memory: &PrivateFd,
        control: Foreign,
    ) -> Result<Self> {
        doorbell::wake_sender()?;
        let memory = RingMemory::map(memory)?;
        let stats = RingStats::open(Path::Local, partner.pid);
        Ok(Self {
            id,
            side,
            partner,
            own_token: ProcessToken::own(),
            memory,
            control,
            neutral,
            invitation: Mutex::default(),
            death_reported: AtomicBool::new(false),
            responsiveness: Responsiveness::new(Some(partner.uid)),
            flows: Flows::new(stats.clone()),
            stats,
        })
    }

    /// `None` once the partner has joined.
    pub(super) fn invitation(&self) -> Option<Arc<Invitation>> {
        lock(&self.invitation).clone()
    }

    #[inline]
    fn mailbox(&self, side: usize) -> &Mailbox {
        &self.memory.mailboxes[side]
    }

    pub(in crate::ring) fn robust_futex(&self) -> (&RobustFutexes, usize) {
        (&self.memory.futexes, self.side)
    }

    #[inline]
    pub fn is_partner_gone(&self) -> bool {
        self.is_death_reported() || self.memory.futexes.has_owner_died(!self.side)
    }

    /// Whether the ring's flows have been told that the partner is gone.
    #[inline]
    pub(in crate::ring) fn is_death_reported(&self) -> bool {
        self.death_reported.load(Acquire)
    }

    #[inline]
    pub fn has_activity(&self) -> bool {
        !self.mailbox(self.side).activity.is_empty()
    }

    /// Tells the owners of the flows that have had activity.
    pub fn dispatch(&self) {
        self.flows.dispatch(&self.mailbox(self.side).activity);
    }

    pub fn add_sleeper(&self, slot: WaiterSlot, doorbell: &Doorbell) {
        self.mailbox(self.side).add_sleeper(slot, doorbell.number());
    }

    pub fn remove_sleeper(&self, slot: WaiterSlot, doorbell: &Doorbell) {
        (self.mailbox(self.side)).remove_sleeper(slot, doorbell.number());
    }

    pub(in crate::ring) fn wake_partner(&self, index: usize, slots: u64) {
        let watchdog = WaiterSlot::WATCHDOG.bit();
        if slots & watchdog != 0 && self.mailbox(1 - self.side).stir(index) {
            self.notify(Notice::Event);
        }
        if slots == watchdog {
            return;
        }
        self.mailbox(1 - self.side)
            .announce(index, slots, |doorbell| {
                self.stats.add(RingCounter::DoorbellsRung, 1);
                let rung = match &self.neutral {
                    Some(neutral) => neutral.ring(self.partner.token, doorbell),
                    None => self.partner.token.ring(doorbell, &[]),
                };
                if rung.is_err() {
                    self.notify(Notice::WakeEveryone);
                }
            });
    }

    #[inline]
    pub(in crate::ring) fn wake_futex(&self, disarmed: &FutexWord) {
        self.stats.add(RingCounter::DoorbellsRung, 1);
        disarmed.wake();
    }

    pub(in crate::ring) fn wake_own(&self, index: usize, slots: u64) {
        (self.mailbox(self.side)).announce(index, slots, Doorbell::ring_own);
    }

    /// Unless it `is_urgent`, it waits for the partner's next round.
    pub(in crate::ring) fn post_event(&self, index: usize, is_urgent: bool) {
        self.mailbox(1 - self.side).events.post(index);
        if is_urgent {
            self.notify(Notice::Event);
        }
    }

    /// A full socket loses nothing: the partner has notices left to read, and then looks anyway.
    fn notify(&self, notice: Notice) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = fault::check(Step::Doorbell)
            .and_then(|()| (self.control).with(|fd| rustix::net::send(fd, &[notice as u8], flags)));
    }

    pub(super) fn control_fd(&self) -> RawFd {
        self.control.number()
    }

    /// Acts on the next notice.
    pub(in crate::ring) fn serve(&self) {
        let mut notice = [0];
        let receive = |fd: std::os::fd::BorrowedFd<'_>| match foreign::has_control_data(fd)? {
            true => Err(Errno::PROTO),
            false => rustix::net::recv(fd, &mut notice, RecvFlags::DONTWAIT),
        };
        match self.control.with(receive) {
            Err(Errno::AGAIN | Errno::INTR) => return,
            Ok((1, _)) => {}
            _ => return self.on_peer_death(),
        }
        self.responsiveness.set_silent(false);
        // While we hold the partner's end of the control socket, its death would not show.
        lock(&self.invitation).take();
        if notice == [Notice::WakeEveryone as u8] {
            Doorbell::ring_all();
        }
        self.deliver_events();
    }

    /// Also called without a notice, which heals a lost one.
    pub(in crate::ring) fn deliver_events(&self) {
        (self.mailbox(self.side).events).drain(|index| self.flows.on_event(index));
    }

    pub(super) fn deliver_stirs(&self, wants_notice: bool) {
        let mailbox = self.mailbox(self.side);
        if wants_notice {
            mailbox.ask_for_notice();
        }
        self.flows.stir(&mailbox.stirs);
    }

    fn on_peer_death(&self) {
        self.death_reported.store(true, Release);
        self.flows.on_event_for_all();
    }
}
