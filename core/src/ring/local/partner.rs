//! The ring that joins this process to one partner process.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::proto::FlowKey;
use crate::ring::doorbell::{self, Doorbell, ProcessToken};
use crate::ring::mailbox::{Lane, Mailbox};
use crate::ring::{Batch, Completion, Device, DropCause, FlowOwner, FlowTag, Ring, Sink, SinkId};
use crate::stats::{Path, RingCounter, RingStats};
use crate::sys::fault::{self, Step};
use crate::sys::lifeline::Lifelines;
use crate::sys::mapping::{Mapping, PAGE, create_sealed};
use crate::sys::poll::{self, PollFd};
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result, lock};

/// Indexed by side.
#[repr(C)]
struct Memory {
    lifelines: Lifelines,
    mailboxes: [Mailbox; 2],
}

const MEMORY_BYTES: usize = size_of::<Memory>().next_multiple_of(PAGE);

/// The messages of the control socket. Its end of file says that the partner is gone.
#[derive(Clone, Copy)]
enum Notice {
    Joined = 1,
    Attention = 2,
    /// A doorbell could not be rung.
    WakeEveryone = 3,
}

impl Sink<()> for Arc<dyn FlowOwner> {
    fn deliver(&self, (): &()) -> std::result::Result<(), DropCause> {
        self.on_activity();
        Ok(())
    }
}

/// The local ring's stand-in for a NIC: a completion is a tag index that the partner posted.
#[derive(Default)]
struct Postings {
    tags: FxHashMap<usize, FlowTag>,
    collected: VecDeque<usize>,
}

impl Device for Postings {
    type Rule = usize;
    type Payload = ();

    fn install(&mut self, _: &FlowKey, tag: FlowTag) -> Result<usize> {
        self.tags.insert(tag.index(), tag);
        Ok(tag.index())
    }

    fn remove(&mut self, index: usize) {
        self.tags.remove(&index);
    }

    fn poll(&mut self, batch: &mut Batch<()>) {
        while !batch.is_full()
            && let Some(index) = self.collected.pop_front()
        {
            match self.tags.get(&index) {
                Some(&tag) => batch.push(Completion {
                    tag: Some(tag),
                    key: None,
                    payload: (),
                }),
                None => batch.reject(DropCause::StaleTag),
            }
        }
    }
}

struct Flows {
    ring: Ring<Postings, Arc<dyn FlowOwner>>,
    /// For the service thread, which must not call an owner with the ring locked.
    owners: FxHashMap<usize, Arc<dyn FlowOwner>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Partner {
    pub uid: u32,
    pub pid: u32,
    pub token: ProcessToken,
}

/// What the partner needs in order to join: the memory, and its end of the control socket.
pub(super) type Invitation = [PrivateFd; 2];

pub struct LocalRing {
    /// The same in both processes.
    pub(super) id: u64,
    /// 0 in the process that made the ring, 1 in the other.
    pub(super) side: usize,
    pub(super) partner: Partner,
    memory: Mapping,
    control: PrivateFd,
    invitation: Mutex<Option<Arc<Invitation>>>,
    mourned: AtomicBool,
    silent: AtomicBool,
    flows: Mutex<Flows>,
    stats: RingStats,
}

impl LocalRing {
    pub(super) fn create(partner: Partner) -> Result<Self> {
        let memory = create_sealed("sockaccel-ring", MEMORY_BYTES)?;
        let (ours, theirs) = {
            let mut registry = Registry::lock();
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            let ends = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
            (registry.adopt(ends.0), registry.adopt(ends.1))
        };
        let ring = Self::new(doorbell::random(), 0, partner, &memory, ours?)?;
        *lock(&ring.invitation) = Some(Arc::new([memory, theirs?]));
        Ok(ring)
    }

    pub(super) fn join(id: u64, partner: Partner, [memory, control]: Invitation) -> Result<Self> {
        let ring = Self::new(id, 1, partner, &memory, control)?;
        ring.notify(Notice::Joined);
        Ok(ring)
    }

    fn new(
        id: u64,
        side: usize,
        partner: Partner,
        memory: &PrivateFd,
        control: PrivateFd,
    ) -> Result<Self> {
        doorbell::clapper()?;
        let memory = Mapping::sealed(memory, MEMORY_BYTES)?;
        memory.make_first_page_private()?;
        let stats = RingStats::open(Path::Local, partner.pid);
        Ok(Self {
            id,
            side,
            partner,
            memory,
            control,
            invitation: Mutex::default(),
            mourned: AtomicBool::new(false),
            silent: AtomicBool::new(false),
            flows: Mutex::new(Flows {
                ring: Ring::new(Postings::default(), stats.clone()),
                owners: FxHashMap::default(),
            }),
            stats,
        })
    }

    /// `None` once the partner has joined.
    pub(super) fn invitation(&self) -> Option<Arc<Invitation>> {
        lock(&self.invitation).clone()
    }

    #[inline]
    fn memory(&self) -> &Memory {
        // SAFETY: the mapping is large enough, holds only atomics, and lives as long as we.
        unsafe { self.memory.start().cast().as_ref() }
    }

    #[inline]
    fn mailbox(&self, side: usize) -> &Mailbox {
        &self.memory().mailboxes[side]
    }

    pub(in crate::ring) fn lifeline(&self) -> (&Lifelines, usize) {
        (&self.memory().lifelines, self.side)
    }

    pub(super) fn attach(&self, key: FlowKey, owner: Arc<dyn FlowOwner>) -> Result<SinkId> {
        let mut flows = lock(&self.flows);
        // Two sinks of one key would share a tag. An earlier borrow's leaves in a moment.
        let sink = flows.ring.attach(key, Arc::clone(&owner))?;
        if flows.owners.contains_key(&sink.tag().index()) {
            flows.ring.detach(sink);
            return Err(Errno::EXIST);
        }
        flows.owners.insert(sink.tag().index(), owner);
        Ok(sink)
    }

    pub(super) fn detach(&self, sink: SinkId) {
        let mut flows = lock(&self.flows);
        if flows.ring.detach(sink).is_some() {
            flows.owners.remove(&sink.tag().index());
        }
    }

    fn attend(&self, index: usize) {
        let owner = lock(&self.flows).owners.get(&index).cloned();
        if let Some(owner) = owner {
            owner.on_attention();
        }
    }

    #[inline]
    pub fn is_partner_gone(&self) -> bool {
        self.is_mourned() || self.memory().lifelines.is_cut(!self.side)
    }

    /// Whether the partner has let a request time out, and sent no notice since.
    pub fn is_partner_silent(&self) -> bool {
        self.silent.load(Acquire)
    }

    pub fn note_silence(&self) {
        self.silent.store(true, Release);
    }

    /// Whether the ring's flows have been told that the partner is gone.
    #[inline]
    pub(in crate::ring) fn is_mourned(&self) -> bool {
        self.mourned.load(Acquire)
    }

    #[inline]
    pub fn has_activity(&self) -> bool {
        !self.mailbox(self.side).activity.is_empty()
    }

    /// Tells the owners of the flows that have had activity.
    pub fn dispatch(&self) {
        let ring = &mut lock(&self.flows).ring;
        let collected = &mut ring.device_mut().collected;
        (self.mailbox(self.side).activity).drain(|index| collected.push_back(index));
        while ring.poll() > 0 {}
    }

    pub fn add_sleeper(&self, lane: Lane, doorbell: &Doorbell) {
        self.mailbox(self.side).add_sleeper(lane, doorbell.number());
    }

    pub fn remove_sleeper(&self, lane: Lane, doorbell: &Doorbell) {
        (self.mailbox(self.side)).remove_sleeper(lane, doorbell.number());
    }

    pub(super) fn wake_partner(&self, index: usize, lanes: u64) {
        self.mailbox(1 - self.side)
            .announce(index, lanes, |doorbell| {
                self.stats.add(RingCounter::DoorbellsRung, 1);
                if self.partner.token.ring(doorbell, &[]).is_err() {
                    self.notify(Notice::WakeEveryone);
                }
            });
    }

    pub(super) fn wake_own(&self, index: usize, lanes: u64) {
        (self.mailbox(self.side)).announce(index, lanes, Doorbell::ring_own);
    }

    pub(super) fn ask_for_attention(&self, index: usize) {
        self.mailbox(1 - self.side).attention.post(index);
        self.notify(Notice::Attention);
    }

    /// A full socket loses nothing: the partner has notices left to read, and then looks anyway.
    fn notify(&self, notice: Notice) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = fault::check(Step::Doorbell)
            .and_then(|()| (self.control).with(|fd| rustix::net::send(fd, &[notice as u8], flags)));
    }

    pub(in crate::ring) fn poll_entry(&self) -> PollFd {
        poll::entry(self.control.number(), poll::READABLE)
    }

    /// Acts on the next notice.
    pub(in crate::ring) fn serve(&self) {
        let mut notice = [0];
        let receive = |fd: std::os::fd::BorrowedFd<'_>| {
            rustix::net::recv(fd, &mut notice, RecvFlags::DONTWAIT)
        };
        match self.control.with(receive) {
            Err(Errno::AGAIN | Errno::INTR) => return,
            Ok((1, _)) => {}
            _ => return self.mourn(),
        }
        self.silent.store(false, Release);
        // While we hold the partner's end of the control socket, its death would not show.
        lock(&self.invitation).take();
        if notice == [Notice::WakeEveryone as u8] {
            Doorbell::ring_all();
        }
        self.attend_to_requests();
    }

    /// Also called without a notice, which heals a lost one.
    pub(in crate::ring) fn attend_to_requests(&self) {
        (self.mailbox(self.side).attention).drain(|index| self.attend(index));
    }

    fn mourn(&self) {
        self.mourned.store(true, Release);
        let owners: Vec<_> = lock(&self.flows).owners.values().cloned().collect();
        owners.iter().for_each(|owner| owner.on_attention());
    }
}
