//! An entry of a socket's route cache: how datagrams to one destination leave.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use crate::handover::Backoff;
use crate::host::Pass;
use crate::proto::{FlowKey, HeaderTemplate};
use crate::ring::nic::{NicRing, Unheard};
use crate::stats::Path;
use crate::sys::clock::Moment;

/// An entry from before this revision of the network is stale.
pub static SETTLED_REVISION: AtomicU64 = AtomicU64::new(0);

/// Through the channel of a flow.
#[derive(Clone, Copy)]
pub struct LocalOutput {
    pub key: FlowKey,
    pub ttl: u8,
    pub tos: u8,
    pub largest_payload: usize,
    /// What needs no fragments.
    pub largest_segment: u16,
    /// Its inode, or 0 if there is not just one.
    pub receiver: u64,
}

#[derive(Default)]
pub enum Output {
    #[default]
    Kernel,
    Local(LocalOutput),
    Nic(NicOutput),
}

pub struct NicOutput {
    pub ring: Arc<NicRing>,
    pub template: HeaderTemplate,
    pub source: SocketAddr,
    pub largest_payload: usize,
    /// For a group that would be looped back.
    pub unheard: Option<Unheard>,
}

impl NicOutput {
    #[inline]
    pub fn may_have_listener(&self) -> bool {
        self.unheard
            .is_some_and(|it| self.ring.listeners.may_have_come_since(it))
    }
}

/// What a send needs to know of an [`Output`] first. It is a copy, so the socket is free to change.
pub enum OutputKind {
    Kernel,
    Local(LocalOutput),
    Nic,
}

impl Output {
    #[inline]
    pub fn kind(&self) -> OutputKind {
        match *self {
            Self::Kernel => OutputKind::Kernel,
            Self::Local(local) => OutputKind::Local(local),
            Self::Nic(_) => OutputKind::Nic,
        }
    }
}

#[derive(Default)]
pub struct DstEntry {
    pub output: Output,
    pub backoff: Backoff,
    pub sends: u32,
    /// Since its pass was last renewed.
    pub has_sent: bool,
    /// Explains a route that has vanished.
    pub last_interface: Option<u32>,
    pub network_revision: u64,
    /// The service thread is to search for its output.
    pub is_wanted: bool,
    /// The last search has found it on this host.
    pub is_local: bool,
    /// With the flow and the interface that it is for. It outlasts the renewals of an output.
    pub pass: Option<((FlowKey, u32), Pass)>,
    pub expires: Moment,
    /// The time of its last search, if that has found no output.
    pub refused_at: Option<Moment>,
    /// This many of its next searches follow after one send.
    pub prompt_searches: u8,
    /// The number of the last look-up that has made a [`LastOutput`] of it.
    pub look_up: u64,
}

/// Where the last plain send went. The next mostly goes there too, and needs no look-up.
pub struct LastOutput {
    /// As the program gave it.
    pub address: Option<SocketAddr>,
    pub way: Way,
}

pub enum Way {
    Local {
        output: LocalOutput,
        network_revision: u64,
        expires: Moment,
    },
    /// With the place in the cache where its entry was.
    Nic(usize),
}

impl LastOutput {
    #[inline(always)]
    pub fn channel_to(&self, address: &Option<SocketAddr>) -> Option<LocalOutput> {
        let Way::Local {
            output,
            network_revision,
            expires,
        } = &self.way
        else {
            return None;
        };
        let serves = self.address == *address
            && *network_revision >= SETTLED_REVISION.load(Acquire)
            && Moment::of_last_tick() < *expires;
        serves.then_some(*output)
    }
}

impl DstEntry {
    /// The entry is at `place` in the cache. Gives `None` if its output is the kernel.
    pub fn way(&self, place: usize) -> Option<Way> {
        match self.output {
            Output::Kernel => None,
            Output::Local(output) => Some(Way::Local {
                output,
                network_revision: self.network_revision,
                expires: self.expires,
            }),
            Output::Nic(_) => Some(Way::Nic(place)),
        }
    }

    pub fn is_on_kernel(&self) -> bool {
        matches!(self.output, Output::Kernel)
    }

    pub fn path(&self) -> Option<Path> {
        match &self.output {
            Output::Nic(output) => Some(output.ring.path),
            _ => None,
        }
    }

    /// Counts a send, and says whether the output has to be found anew first.
    #[inline]
    pub fn count_call(&mut self, now: Moment) -> bool {
        self.count_send();
        match self.output {
            Output::Kernel => self.backoff.count_call(),
            _ => self.is_stale(now),
        }
    }

    #[inline]
    pub fn is_stale(&self, now: Moment) -> bool {
        now >= self.expires
            || self.network_revision < SETTLED_REVISION.load(Acquire)
            || matches!(&self.output, Output::Nic(it) if it.may_have_listener())
    }

    /// Counts a send and gives its output, if that is on `ring` and up to date.
    pub fn count_send_on(&mut self, ring: &Arc<NicRing>, now: Moment) -> Option<&mut NicOutput> {
        let is_there = matches!(&self.output, Output::Nic(it) if Arc::ptr_eq(&it.ring, ring));
        (is_there && !self.is_stale(now)).then(|| self.count_send())?;
        match &mut self.output {
            Output::Nic(output) => Some(output),
            _ => None,
        }
    }

    #[inline]
    pub fn count_send(&mut self) {
        (self.sends, self.has_sent) = (self.sends.saturating_add(1), true);
    }
}
