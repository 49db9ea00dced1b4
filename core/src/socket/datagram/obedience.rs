//! What the service thread does to keep a UDP socket's flows within the host's rules.

use rustc_hash::FxHashSet;

use super::driver::Datagram;
use super::senders::flow_between;
use super::source::RxSource;
use crate::guardian::Tuple;
use crate::handover::{Release, Retry, Unread};
use crate::host::{self, NOT_ADMITTED, Pass, RULES_CHANGED};
use crate::proto::FlowKey;
use crate::sys::clock::Moment;

fn flow_of(source: &RxSource) -> Option<FlowKey> {
    let key = source.open_channel()?.key();
    Some(flow_between(key.local(), key.remote()?))
}

impl Datagram {
    /// Called when the rules may have changed.
    pub(in crate::socket) fn obey(&mut self) {
        if self
            .flows
            .generation
            .is_some_and(|known| known != host::generation())
        {
            self.give_back(RULES_CHANGED.into());
        }
    }

    /// Has the kernel admit these flows anew, now that they have had their first answer.
    pub(in crate::socket) fn heed_answers(&mut self, answered: &FxHashSet<Tuple>, now: Moment) {
        for entry in self.flows.routes.values_mut() {
            if (entry.pass.as_mut()).is_some_and(|(_, pass)| pass.heed_answers(answered, now)) {
                entry.expires = now;
            }
        }
        if self.flows.senders.heed_answers(answered, now) {
            self.review(now);
        }
    }

    /// Called now and then. Sends renew their own passes.
    pub(in crate::socket) fn review(&mut self, now: Moment) {
        let sources = &self.flows.sources;
        let arrivals = |key: &FlowKey| {
            let source = sources.iter().find(|source| flow_of(source) == Some(*key));
            source.map(|source| source.queue.arrivals())
        };
        let lapsed = self.flows.senders.review(arrivals, now);
        let has_lapsed = |source: &RxSource| match flow_of(source) {
            Some(key) => lapsed.contains_key(&key),
            None => lapsed.keys().any(|key| source.claim.has(key)),
        };
        let release = Release {
            retry: Retry::Soon,
            ..Release::for_now(NOT_ADMITTED.reason, Unread::Keep)
        };
        if !lapsed.is_empty() {
            self.close_sources(|source| has_lapsed(source).then_some(release));
        }
        lapsed.into_values().for_each(Pass::repeat_deletion);
    }
}
