//! The steering table: one rule for each key that has sinks. It has no lock of its own.

use std::cell::Cell;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::FlowTag;
use crate::proto::FlowKey;
use crate::stats::{Listing, Reason, RingCounter, RingStats};
use crate::sys::fault::{self, Step};

/// Names an attached sink to the table that it is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SinkId {
    tag: FlowTag,
    pub(super) serial: u64,
}

impl SinkId {
    /// The tag of the rule that steers to this sink.
    #[inline]
    pub fn tag(self) -> FlowTag {
        self.tag
    }
}

struct Attached<S> {
    id: SinkId,
    sink: S,
    _listing: Option<Listing>,
}

struct Rule<S> {
    tag: FlowTag,
    key: FlowKey,
    /// Whether a narrower key has a sink, so that a tag alone does not settle where a frame goes.
    contested: bool,
    /// Oldest first.
    sinks: Vec<Attached<S>>,
}

impl<S> Rule<S> {
    /// Whether this rule's sinks and no others are owed `frame`.
    #[inline(always)]
    fn owns(&self, frame: &FlowKey) -> bool {
        let wider_rules_share = frame.is_multicast() && self.key.is_connected();
        !self.contested && !wider_rules_share && self.key.covers(frame)
    }

    #[inline(never)]
    fn deliver<'a>(&'a self, deliver: &mut impl FnMut(&'a S)) {
        let newest = self.sinks.len().saturating_sub(1);
        let first = if newest == 0 || self.key.is_multicast() {
            0
        } else {
            newest
        };
        for attached in &self.sinks[first..] {
            deliver(&attached.sink);
        }
    }
}

pub struct SteeringTable<S> {
    /// Indexed by flow tag.
    rules: Slab<Rule<S>>,
    tags: FxHashMap<FlowKey, FlowTag>,
    /// How many rules are narrower than a key, whether or not that key has a rule itself.
    narrower_rules: FxHashMap<FlowKey, usize>,
    last_serial: u64,
    /// The tag that the last look-up by key ended at. The next frame is often of the same flow.
    likely_tag: Cell<Option<FlowTag>>,
    pub stats: RingStats,
}

impl<S> SteeringTable<S> {
    pub fn new(stats: RingStats) -> Self {
        Self {
            rules: Slab::new(),
            tags: FxHashMap::default(),
            narrower_rules: FxHashMap::default(),
            last_serial: 0,
            likely_tag: Cell::new(None),
            stats,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tags.is_empty()
    }

    pub fn has(&self, key: &FlowKey) -> bool {
        self.tags.contains_key(key)
    }

    pub fn sinks(&self) -> impl Iterator<Item = (FlowKey, SinkId, &S)> {
        self.rules
            .iter()
            .flat_map(|(_, rule)| rule.sinks.iter().map(|one| (rule.key, one.id, &one.sink)))
    }

    pub fn sinks_mut(&mut self) -> impl Iterator<Item = &mut S> {
        let attached = self.rules.iter_mut().flat_map(|(_, rule)| &mut rule.sinks);
        attached.map(|it| &mut it.sink)
    }

    pub fn get(&self, id: SinkId) -> Option<&S> {
        let sinks = &self.rules.get(id.tag.index())?.sinks;
        Some(&sinks.iter().find(|attached| attached.id == id)?.sink)
    }

    /// Every sink whose key covers a frame's, and not only those that it would be steered to.
    #[inline]
    pub fn covering(&self, frame: &FlowKey) -> impl Iterator<Item = &S> {
        let rule_of = |key| self.rules.get(self.tags.get(&key)?.index());
        (frame.widening().filter_map(rule_of)).flat_map(|rule| rule.sinks.iter().map(|it| &it.sink))
    }

    /// The newest sink of the rule whose tag has this index.
    #[inline]
    pub fn sink_at(&self, index: usize) -> Option<&S> {
        Some(&self.rules.get(index)?.sinks.last()?.sink)
    }

    /// Steers `key` to `sink`, calling `install` if it is the key's first. Of several sinks, the
    /// newest gets unicast, as on Linux. `accel stats` lists it under the socket numbered `owner`.
    ///
    /// A failure, as past [`super::MAX_RULES`], changes nothing.
    pub fn attach<E: From<Reason>>(
        &mut self,
        key: FlowKey,
        sink: S,
        owner: Option<usize>,
        install: impl FnOnce(FlowTag) -> Result<(), E>,
    ) -> Result<SinkId, E> {
        let tag = match self.tags.get(&key) {
            Some(&tag) => tag,
            None => (self.add_rule(key, install))
                .inspect_err(|_| self.stats.add(RingCounter::RulesRefused, 1))?,
        };
        self.last_serial += 1;
        let (serial, index) = (self.last_serial, tag.index());
        let id = SinkId { tag, serial };
        // The sink comes first: after a panic, a rule is found and removed by its sinks.
        let (sinks, _listing) = (&mut self.rules[index].sinks, None);
        sinks.push(Attached { id, sink, _listing });
        let newest = sinks.len() - 1;
        sinks[newest]._listing = owner.map(|owner| self.stats.list_sink(owner, index, &key));
        Ok(id)
    }

    /// Takes a sink out, unless it has left already. The last of a key takes the rule along.
    pub fn detach(&mut self, id: SinkId) -> Option<S> {
        let rule = self.rules.get_mut(id.tag.index())?;
        let position = (rule.sinks.iter()).position(|attached| attached.id == id)?;
        let (key, detached) = (rule.key, rule.sinks.remove(position));
        if rule.sinks.is_empty() {
            self.remove_rule(key, id.tag);
        }
        Some(detached.sink)
    }

    /// Calls `deliver` for each sink that is owed a frame with this key, and says whether any is.
    #[inline(always)]
    pub fn steer<'a>(
        &'a self,
        tag: Option<FlowTag>,
        frame: &FlowKey,
        mut deliver: impl FnMut(&'a S),
    ) -> bool {
        let hint = tag.or(self.likely_tag.get());
        match hint.and_then(|tag| self.rules.get(tag.index())) {
            Some(rule) if rule.owns(frame) => {
                match &rule.sinks[..] {
                    [only] => deliver(&only.sink),
                    _ => rule.deliver(&mut deliver),
                }
                true
            }
            _ => self.steer_by_key(frame, &mut deliver),
        }
    }

    #[inline(never)]
    fn steer_by_key<'a>(&'a self, frame: &FlowKey, deliver: &mut impl FnMut(&'a S)) -> bool {
        let mut matched = false;
        let rule_of = |key| self.rules.get(self.tags.get(&key)?.index());
        for rule in frame.widening().filter_map(rule_of) {
            rule.deliver(deliver);
            self.likely_tag.set(Some(rule.tag));
            matched = true;
            if !frame.is_multicast() {
                break;
            }
        }
        matched
    }

    fn add_rule<E: From<Reason>>(
        &mut self,
        key: FlowKey,
        install: impl FnOnce(FlowTag) -> Result<(), E>,
    ) -> Result<FlowTag, E> {
        let tag = FlowTag::of(self.rules.vacant_key())
            .filter(|_| fault::check(Step::Rule).is_ok())
            .ok_or(Reason::RuleRefused)?;
        install(tag)?;
        self.stats.add(RingCounter::RulesInstalled, 1);
        self.rules.insert(Rule {
            tag,
            key,
            contested: self.narrower_rules.contains_key(&key),
            sinks: Vec::with_capacity(1),
        });
        self.tags.insert(key, tag);
        for wider in key.widening().skip(1) {
            *self.narrower_rules.entry(wider).or_default() += 1;
            self.set_contested(&wider, true);
        }
        Ok(tag)
    }

    fn remove_rule(&mut self, key: FlowKey, tag: FlowTag) {
        self.rules.remove(tag.index());
        self.tags.remove(&key);
        self.stats.add(RingCounter::RulesRemoved, 1);
        for wider in key.widening().skip(1) {
            if let Entry::Occupied(mut count) = self.narrower_rules.entry(wider) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                    self.set_contested(&wider, false);
                }
            }
        }
    }

    fn set_contested(&mut self, key: &FlowKey, contested: bool) {
        if let Some(tag) = self.tags.get(key) {
            self.rules[tag.index()].contested = contested;
        }
    }
}
