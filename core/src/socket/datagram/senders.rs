//! The senders that the kernel has delivered from under the host's present rules. Where the host
//! filters at all, only their flows go on a ring.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::guardian::Tuple;
use crate::handover::Refusal;
use crate::host::{Inquiry, NOT_ADMITTED, Pass, Rules};
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::filters::ipsec;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network::{Route, RouteKind};
use crate::sys::{Errno, Result, message};

/// Each has a steering rule.
const MOST_ADMITTED: usize = 1024;
const MOST_CANDIDATES: usize = 4096;
/// The least that the kernel charges a socket for a datagram.
const SMALLEST_CHARGE: u32 = 512;
/// A new plan installs every rule anew, so it waits this long, and a little more for each.
const PLAN_GAP: Duration = Duration::from_millis(20);
const PLAN_GAP_PER_RULE: Duration = Duration::from_millis(1);

pub struct Sender {
    pass: Pass,
    /// A datagram has come since the last review.
    pub heard: Arc<AtomicBool>,
    /// What its channel had had at the last review, if it is local.
    arrivals: u64,
    /// Where the route back to it leads.
    pub interface: Option<u32>,
    /// As it stood when that was looked up.
    network_revision: u64,
}

#[derive(Default)]
pub struct Senders {
    /// The next datagram that the kernel delivers is a sample.
    pub is_listening: bool,
    /// How many of the kernel socket's datagrams may have come before the rules last changed.
    older: Option<u32>,
    /// Those that have been sampled once. Most senders of a busy server never come again.
    candidates: FxHashSet<FlowKey>,
    pub admitted: FxHashMap<FlowKey, Sender>,
    /// Some have no steering rule yet.
    has_newcomers: bool,
    next_plan: Moment,
}

/// Frames have no scope.
pub fn flow_between(local: SocketAddr, sender: SocketAddr) -> FlowKey {
    let bare = |end: SocketAddr| SocketAddr::new(end.ip(), end.port());
    FlowKey::connected(Protocol::Udp, bare(local), bare(sender))
}

impl Senders {
    /// Called before a receive from the kernel socket, with no other thread in one. Gives that
    /// datagram's flow if it shows anything. An error is the socket's.
    pub fn sample(&mut self, kernel: KernelSocket, is_peek: bool) -> Result<Option<FlowKey>> {
        let backlog = || {
            kernel
                .memory()
                .map_or(u32::MAX, |memory| memory.received / SMALLEST_CHARGE)
        };
        let older = self.older.get_or_insert_with(backlog);
        if *older > 0 {
            *older = (*older - u32::from(!is_peek)).min(backlog());
            return Ok(None);
        }
        match message::peek_ends(kernel) {
            Err(Errno::AGAIN) => Ok(None),
            peeked => {
                self.is_listening = false;
                Ok(peeked?.map(|[local, sender]| flow_between(local, sender)))
            }
        }
    }

    /// Called with a sample, and the route back to its sender. Says whether it is new.
    pub fn admit(
        &mut self,
        key: FlowKey,
        has_rule: bool,
        back: Option<&Route>,
        rules: Rules,
    ) -> Result<bool, Refusal> {
        let is_local = back.is_some_and(|route| route.kind == RouteKind::Local);
        let (interface, network_revision) =
            (back.map(|route| route.interface), nic::network_revision());
        if let Some(sender) = self.admitted.get_mut(&key) {
            sender.heard.store(true, Relaxed);
            // Its route or rp_filter may have kept it out of the last plan.
            let may_have_moved = sender.network_revision != network_revision;
            self.has_newcomers |= may_have_moved && !has_rule && !is_local;
            (sender.interface, sender.network_revision) = (interface, network_revision);
            return Ok(false);
        }
        if self.candidates.len() >= MOST_CANDIDATES {
            self.candidates.clear();
        }
        if self.admitted.len() >= MOST_ADMITTED {
            // Those with a pass that needs renewing leave when that lapses.
            self.admitted.retain(|_, sender| {
                !sender.pass.is_standing() || sender.heard.swap(false, Relaxed)
            });
            return Err(Reason::RuleRefused.into());
        }
        if !is_local && !self.admitted.is_empty() && self.candidates.insert(key) {
            return Err(NOT_ADMITTED);
        }
        let pass = Pass::obtain(&key, Inquiry::Delivered, rules)?;
        let is_in_clear = || Some(ipsec::shows_on(back?, key.remote()?) == Ok(false));
        if pass.is_unexamined && !is_local && is_in_clear() == Some(false) {
            return Err(Reason::Encapsulated.into());
        }
        self.admitted.insert(
            key,
            Sender {
                pass,
                heard: Arc::new(AtomicBool::new(true)),
                arrivals: 0,
                interface,
                network_revision,
            },
        );
        self.has_newcomers |= !is_local;
        Ok(true)
    }

    pub fn is_plan_due(&self, now: Moment) -> bool {
        self.has_newcomers && now >= self.next_plan
    }

    pub fn note_plan(&mut self, now: Moment) {
        self.has_newcomers = false;
        self.next_plan = now + PLAN_GAP + PLAN_GAP_PER_RULE * self.admitted.len() as u32;
    }

    /// Says whether any pass has lapsed.
    pub fn heed_answers(&mut self, answered: &FxHashSet<Tuple>, now: Moment) -> bool {
        let heed = |has_any, sender: &mut Sender| has_any | sender.pass.heed_answers(answered, now);
        self.admitted.values_mut().fold(false, heed)
    }

    /// Renews the passes, and gives the flows whose passes have lapsed.
    pub fn review(
        &mut self,
        arrivals: impl Fn(&FlowKey) -> Option<u64>,
        now: Moment,
    ) -> FxHashMap<FlowKey, Pass> {
        let has_lapsed = |key: &FlowKey, sender: &mut Sender| {
            sender.pass.is_due(now) && {
                let has_grown = arrivals(key)
                    .is_some_and(|count| std::mem::replace(&mut sender.arrivals, count) != count);
                sender
                    .pass
                    .renew(sender.heard.swap(false, Relaxed) || has_grown, now)
                    .is_err()
            }
        };
        let lapsed = self.admitted.extract_if(has_lapsed);
        let lapsed = FxHashMap::from_iter(lapsed.map(|(key, sender)| (key, sender.pass)));
        self.older.take_if(|_| !lapsed.is_empty());
        lapsed
    }
}
