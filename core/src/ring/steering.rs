//! The steering table: sinks share a flow when their keys are equal, and flows share a rule when
//! the device says so.

use std::cell::Cell;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{DropCause, FlowTag};
use crate::proto::FlowKey;
use crate::sys::{Errno, Result};

/// Names an attached sink to the ring that it is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SinkId {
    tag: FlowTag,
    flow: usize,
    pub(super) serial: u64,
}

impl SinkId {
    /// The tag of the rule that steers to this sink.
    #[inline]
    pub fn tag(self) -> FlowTag {
        self.tag
    }
}

struct Rule<R> {
    tag: FlowTag,
    key: FlowKey,
    in_device: R,
    flows: Vec<usize>,
}

struct Flow<S> {
    key: FlowKey,
    tag: FlowTag,
    /// Whether a narrower key has a sink, so that a tag alone does not settle where a frame goes.
    contested: bool,
    /// Oldest first, each with its serial number.
    sinks: Vec<(u64, S)>,
}

impl<S> Flow<S> {
    /// Whether this flow and no other is owed `frame`.
    #[inline]
    fn owns(&self, frame: &FlowKey) -> bool {
        let wider_flows_share = self.key.is_connected() && self.key.is_multicast();
        !self.contested && !wider_flows_share && self.key.covers(frame)
    }

    #[inline(always)]
    fn deliver<'a>(&'a self, deliver: &mut impl FnMut(&'a S)) {
        let newest = self.sinks.len().saturating_sub(1);
        let first = if newest == 0 || self.key.is_multicast() {
            0
        } else {
            newest
        };
        for (_, sink) in &self.sinks[first..] {
            deliver(sink);
        }
    }
}

pub(super) struct SteeringTable<R, S> {
    /// Indexed by flow tag.
    rules: Vec<Option<Rule<R>>>,
    /// The next tag of each vacant index.
    free_tags: Vec<FlowTag>,
    tag_by_rule_key: FxHashMap<FlowKey, FlowTag>,
    flows: Slab<Flow<S>>,
    flow_by_key: FxHashMap<FlowKey, usize>,
    /// How many flows are narrower than a key, whether or not that key has a flow itself.
    narrower_flows: FxHashMap<FlowKey, usize>,
    last_serial: u64,
    /// The tag that the last look-up by key ended at. The next frame is often of the same flow.
    likely_tag: Cell<Option<FlowTag>>,
}

impl<R, S> SteeringTable<R, S> {
    pub fn new() -> Self {
        Self {
            rules: Vec::new(),
            free_tags: Vec::new(),
            tag_by_rule_key: FxHashMap::default(),
            flows: Slab::new(),
            flow_by_key: FxHashMap::default(),
            narrower_flows: FxHashMap::default(),
            last_serial: 0,
            likely_tag: Cell::new(None),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    pub fn sinks(&self) -> Vec<(FlowKey, SinkId)> {
        let mut all = Vec::new();
        for (index, flow) in &self.flows {
            let id = |serial| SinkId {
                tag: flow.tag,
                flow: index,
                serial,
            };
            all.extend(flow.sinks.iter().map(|&(serial, _)| (flow.key, id(serial))));
        }
        all
    }

    /// Adds a sink, calling `install` if it is the first under `rule_key`.
    pub fn attach(
        &mut self,
        key: FlowKey,
        rule_key: FlowKey,
        sink: S,
        install: impl FnOnce(FlowTag) -> Result<R>,
    ) -> Result<SinkId> {
        let index = match self.flow_by_key.get(&key) {
            Some(&index) => index,
            None => {
                let tag = match self.tag_by_rule_key.get(&rule_key) {
                    Some(&tag) => tag,
                    None => self.add_rule(rule_key, install)?,
                };
                self.add_flow(key, tag)
            }
        };
        self.last_serial += 1;
        let flow = &mut self.flows[index];
        flow.sinks.push((self.last_serial, sink));
        Ok(SinkId {
            tag: flow.tag,
            flow: index,
            serial: self.last_serial,
        })
    }

    /// Takes a sink out, calling `remove` if it was the last under its rule.
    pub fn detach(&mut self, id: SinkId, remove: impl FnOnce(R)) -> Option<S> {
        let sinks = &mut self.flows.get_mut(id.flow)?.sinks;
        let position = sinks.iter().position(|(serial, _)| *serial == id.serial)?;
        let (_, sink) = sinks.remove(position);
        if sinks.is_empty() {
            let tag = self.remove_flow(id.flow);
            if let Some(rule) = self.rules[tag.index()].take_if(|rule| rule.flows.is_empty()) {
                self.tag_by_rule_key.remove(&rule.key);
                self.free_tags.push(tag.successor());
                remove(rule.in_device);
            }
        }
        Some(sink)
    }

    /// Calls `deliver` for each sink that is owed a completion with this tag and key.
    #[inline]
    pub fn steer<'a>(
        &'a self,
        tag: Option<FlowTag>,
        frame: Option<&FlowKey>,
        mut deliver: impl FnMut(&'a S),
    ) -> std::result::Result<(), DropCause> {
        let guess = || frame.and(self.likely_tag.get());
        let rule = tag.or_else(guess).and_then(|tag| self.rule(tag));
        if let Some(rule) = rule
            && let [only] = rule.flows[..]
        {
            let flow = &self.flows[only];
            // A key is checked even under a live tag: the generation may have come round again.
            if frame.map_or_else(|| flow.key == rule.key, |frame| flow.owns(frame)) {
                flow.deliver(&mut deliver);
                return Ok(());
            }
        }
        match frame {
            Some(frame) if self.steer_by_key(frame, &mut deliver) => Ok(()),
            None if tag.is_some() && rule.is_none() => Err(DropCause::StaleTag),
            _ => Err(DropCause::NoSink),
        }
    }

    #[inline(never)]
    fn steer_by_key<'a>(&'a self, frame: &FlowKey, deliver: &mut impl FnMut(&'a S)) -> bool {
        let mut matched = false;
        for &index in frame
            .widening()
            .filter_map(|key| self.flow_by_key.get(&key))
        {
            self.flows[index].deliver(deliver);
            self.likely_tag.set(Some(self.flows[index].tag));
            matched = true;
            if !frame.is_multicast() {
                break;
            }
        }
        matched
    }

    #[inline]
    fn rule(&self, tag: FlowTag) -> Option<&Rule<R>> {
        let rule = self.rules.get(tag.index())?.as_ref()?;
        (rule.tag == tag).then_some(rule)
    }

    fn add_rule(
        &mut self,
        key: FlowKey,
        install: impl FnOnce(FlowTag) -> Result<R>,
    ) -> Result<FlowTag> {
        let tag = match self.free_tags.last() {
            Some(&tag) => tag,
            None => FlowTag::first(self.rules.len()).ok_or(Errno::NOSPC)?,
        };
        let rule = Some(Rule {
            tag,
            key,
            in_device: install(tag)?,
            flows: Vec::new(),
        });
        match self.free_tags.pop() {
            Some(_) => self.rules[tag.index()] = rule,
            None => self.rules.push(rule),
        }
        self.tag_by_rule_key.insert(key, tag);
        Ok(tag)
    }

    fn add_flow(&mut self, key: FlowKey, tag: FlowTag) -> usize {
        let index = self.flows.insert(Flow {
            key,
            tag,
            contested: self.narrower_flows.contains_key(&key),
            sinks: Vec::with_capacity(1),
        });
        self.flow_by_key.insert(key, index);
        if let Some(rule) = &mut self.rules[tag.index()] {
            rule.flows.push(index);
        }
        for wider in key.widening().skip(1) {
            *self.narrower_flows.entry(wider).or_default() += 1;
            self.set_contested(&wider, true);
        }
        index
    }

    /// Returns the tag of the rule that the flow was under.
    fn remove_flow(&mut self, index: usize) -> FlowTag {
        let Flow { key, tag, .. } = self.flows.remove(index);
        self.flow_by_key.remove(&key);
        if let Some(rule) = &mut self.rules[tag.index()] {
            rule.flows.retain(|&flow| flow != index);
        }
        for wider in key.widening().skip(1) {
            if let Entry::Occupied(mut count) = self.narrower_flows.entry(wider) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                    self.set_contested(&wider, false);
                }
            }
        }
        tag
    }

    fn set_contested(&mut self, key: &FlowKey, contested: bool) {
        if let Some(&index) = self.flow_by_key.get(key) {
            self.flows[index].contested = contested;
        }
    }
}
