//! Random histories, with the ring compared to the model after every step.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::fake::{self, FakeRing, FakeSink, Payload, REFUSAL, Sharing};
use super::model::{Tuple, frame_tuple, sink_tuple};
use crate::proto::FlowKey;
use crate::ring::{BATCH, Completion, FlowTag, SinkId};
use crate::stats::{Counter, RingCounter};

#[derive(Clone, Debug)]
enum Step {
    Attach { tuple: Tuple, refused: bool },
    Detach(Index),
    DetachAgain(Index),
    ToggleFull(Index),
    Arrive(Vec<Arrival>),
    Poll,
}

#[derive(Clone, Debug)]
enum Arrival {
    Malformed,
    /// A frame that an attached sink matches, with the tag of that sink's rule.
    Steered(Index),
    /// `tag` picks any tag that the ring has used, whether it fits the frame or not.
    Valid {
        tag: Option<Index>,
        frame: Option<Tuple>,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let valid = (
        prop::option::weighted(0.8, any::<Index>()),
        prop::option::weighted(0.7, frame_tuple()),
    );
    let arrival = prop_oneof![
        1 => Just(Arrival::Malformed),
        5 => any::<Index>().prop_map(Arrival::Steered),
        10 => valid.prop_map(|(tag, frame)| Arrival::Valid { tag, frame }),
    ];
    let attach = (sink_tuple(), prop::bool::weighted(0.15));
    prop_oneof![
        8 => attach.prop_map(|(tuple, refused)| Step::Attach { tuple, refused }),
        4 => any::<Index>().prop_map(Step::Detach),
        1 => any::<Index>().prop_map(Step::DetachAgain),
        1 => any::<Index>().prop_map(Step::ToggleFull),
        3 => vec(arrival, 1..BATCH + 8).prop_map(Step::Arrive),
        4 => Just(Step::Poll),
    ]
}

struct Attached {
    id: SinkId,
    tuple: Tuple,
    sink: FakeSink,
    owed: Vec<Payload>,
}

struct Queued {
    tag: Option<FlowTag>,
    frame: Option<Tuple>,
    payload: Payload,
}

/// A ring, and what it should hold.
struct Trial {
    ring: FakeRing,
    sharing: Sharing,
    /// Oldest first.
    attached: Vec<Attached>,
    detached: Vec<SinkId>,
    rules: HashMap<FlowTag, FlowKey>,
    used_tags: Vec<FlowTag>,
    queue: VecDeque<Option<Queued>>,
    payloads: Payload,
    counts: Vec<u64>,
}

impl Trial {
    fn new(sharing: Sharing) -> Self {
        Self {
            ring: fake::ring(sharing),
            sharing,
            attached: Vec::new(),
            detached: Vec::new(),
            rules: HashMap::new(),
            used_tags: Vec::new(),
            queue: VecDeque::new(),
            payloads: 0,
            counts: vec![0; RingCounter::ALL.len()],
        }
    }

    fn count(&mut self, counter: RingCounter) {
        self.counts[counter.index()] += 1;
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Attach { tuple, refused } => self.attach(tuple, refused),
            Step::Detach(pick) if !self.attached.is_empty() => {
                self.detach(pick.index(self.attached.len()));
            }
            Step::DetachAgain(pick) if !self.detached.is_empty() => {
                assert!(self.ring.detach(*pick.get(&self.detached)).is_none());
            }
            Step::ToggleFull(pick) if !self.attached.is_empty() => {
                pick.get(&self.attached).sink.0.full.update(|full| !full);
            }
            Step::Arrive(arrivals) => arrivals.into_iter().for_each(|one| self.arrive(one)),
            Step::Poll => self.poll(),
            Step::Detach(_) | Step::DetachAgain(_) | Step::ToggleFull(_) => {}
        }
        self.compare();
    }

    fn attach(&mut self, tuple: Tuple, refused: bool) {
        let rule_key = self.sharing.rule_key(&tuple.key());
        let is_first = !self.rules.values().any(|key| *key == rule_key);
        let sink = FakeSink::default();
        self.ring.device_mut().refuses = refused;
        let outcome = self.ring.attach(tuple.key(), sink.clone());
        if is_first && refused {
            assert_eq!(outcome, Err(REFUSAL));
            assert_eq!(Rc::strong_count(&sink.0), 1);
            return self.count(RingCounter::RulesRefused);
        }
        let id = outcome.unwrap();
        if is_first {
            assert!(!self.used_tags.contains(&id.tag()));
            self.used_tags.push(id.tag());
            self.rules.insert(id.tag(), rule_key);
            self.count(RingCounter::RulesInstalled);
        }
        assert_eq!(self.rules[&id.tag()], rule_key);
        self.attached.push(Attached {
            id,
            tuple,
            sink,
            owed: Vec::new(),
        });
    }

    fn detach(&mut self, position: usize) {
        let Attached { id, sink, .. } = self.attached.remove(position);
        assert!(Rc::ptr_eq(&self.ring.detach(id).unwrap().0, &sink.0));
        self.detached.push(id);
        if self.under(id.tag()).is_empty() {
            self.rules.remove(&id.tag());
            self.count(RingCounter::RulesRemoved);
        }
    }

    /// The positions of the sinks that a rule steers to.
    fn under(&self, tag: FlowTag) -> Vec<usize> {
        let positions = 0..self.attached.len();
        Vec::from_iter(positions.filter(|&sink| self.attached[sink].id.tag() == tag))
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.payloads += 1;
        let queued = match arrival {
            Arrival::Malformed => None,
            Arrival::Steered(_) if self.attached.is_empty() => return,
            Arrival::Steered(pick) => Some(Queued {
                tag: Some(pick.get(&self.attached).id.tag()),
                frame: Some(pick.get(&self.attached).tuple.matching_frame()),
                payload: self.payloads,
            }),
            Arrival::Valid { tag, frame } => Some(Queued {
                tag: (tag.filter(|_| !self.used_tags.is_empty()))
                    .map(|pick| *pick.get(&self.used_tags)),
                frame,
                payload: self.payloads,
            }),
        };
        let completion = queued.as_ref().map(|queued| Completion {
            tag: queued.tag,
            key: queued.frame.map(|frame| frame.key()),
            payload: queued.payload,
        });
        self.ring.device_mut().arrivals.push_back(completion);
        self.queue.push_back(queued);
    }

    fn poll(&mut self) {
        let taken = self.queue.len().min(BATCH);
        assert_eq!(self.ring.poll(), taken);
        let batch: Vec<_> = self.queue.drain(..taken).collect();
        for queued in &batch {
            self.count(RingCounter::Completions);
            match queued {
                Some(queued) => self.dispatch(queued),
                None => self.count(RingCounter::DroppedMalformed),
            }
        }
        let payloads = Vec::from_iter(batch.iter().flatten().map(|queued| queued.payload));
        let device = self.ring.device_mut();
        assert_eq!(device.refills.pop(), (taken > 0).then_some(payloads));
        assert!(device.refills.is_empty());
        if taken > 0 {
            self.count(RingCounter::Batches);
        }
    }

    fn dispatch(&mut self, queued: &Queued) {
        let receivers = match (queued.frame, queued.tag) {
            // A tag is only a short cut: the key decides.
            (Some(frame), _) => {
                frame.receivers(&Vec::from_iter(self.attached.iter().map(|sink| sink.tuple)))
            }
            (None, Some(tag)) if self.rules.contains_key(&tag) => self.receivers_by_tag(tag),
            (None, Some(_)) => return self.count(RingCounter::DroppedStaleTag),
            (None, None) => Vec::new(),
        };
        if receivers.is_empty() {
            self.count(RingCounter::DroppedNoSink);
        }
        for sink in receivers {
            match self.attached[sink].sink.0.full.get() {
                true => self.count(RingCounter::DroppedSinkFull),
                false => self.attached[sink].owed.push(queued.payload),
            }
        }
    }

    /// A tag alone is enough only if the rule matches exactly what all its sinks asked for.
    fn receivers_by_tag(&self, tag: FlowTag) -> Vec<usize> {
        let (mut sinks, rule_key) = (self.under(tag), self.rules[&tag]);
        if (sinks.iter()).any(|&sink| self.attached[sink].tuple.key() != rule_key) {
            return Vec::new();
        }
        match rule_key.is_multicast() {
            true => sinks,
            false => Vec::from_iter(sinks.pop()),
        }
    }

    fn compare(&self) {
        assert_eq!(self.ring.device().rules, self.rules);
        assert_eq!(self.ring.is_empty(), self.attached.is_empty());
        let mut listed = self.ring.sinks();
        listed.sort_by_key(|(_, id)| id.serial);
        let attached = self.attached.iter().map(|sink| (sink.tuple.key(), sink.id));
        assert_eq!(listed, Vec::from_iter(attached));
        for Attached {
            tuple, sink, owed, ..
        } in &self.attached
        {
            assert_eq!(*sink.0.received.borrow(), *owed, "{tuple:?}");
        }
        for (&counter, &count) in RingCounter::ALL.iter().zip(&self.counts) {
            assert_eq!(self.ring.stats().get(counter), count, "{counter:?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_ring_agrees_with_the_model(
        sharing in select(&[Sharing::None, Sharing::ByLocalEnd, Sharing::ByLocalAddress]),
        steps in vec(step(), 0..80),
    ) {
        let mut trial = Trial::new(sharing);
        steps.into_iter().for_each(|step| trial.take(step));
        while !trial.attached.is_empty() {
            trial.detach(0);
            trial.take(Step::Poll);
        }
        prop_assert!(trial.ring.device().rules.is_empty());
    }

    #[test]
    fn a_tag_has_24_bits_and_is_neither_all_zeros_nor_all_ones(
        generation in prop_oneof![Just(0), Just(1), Just(254), Just(255), 0..1u32 << 16],
        index in prop_oneof![Just(0), Just(u16::MAX), any::<u16>()],
    ) {
        let bits = generation << 16 | u32::from(index);
        let read = FlowTag::from_bits(bits).map(|tag| (tag.bits(), tag.index()));
        prop_assert_eq!(read, (1..255).contains(&generation).then_some((bits, index.into())));
    }
}
