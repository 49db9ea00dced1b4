//! Random histories, with the ring compared to the model after every step.

use std::collections::HashMap;
use std::rc::Rc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::fake::{self, FakeSink, Payload, REFUSAL, Table};
use super::model::{Tuple, frame_tuple, sink_tuple};
use crate::proto::FlowKey;
use crate::ring::{BATCH, Batch, FlowTag, SinkId};
use crate::stats::{Counter, RingCounter};

#[derive(Clone, Debug)]
enum Step {
    Attach { tuple: Tuple, refused: bool },
    Detach(Index),
    DetachAgain(Index),
    ToggleFull(Index),
    Arrive(Vec<Arrival>),
}

#[derive(Clone, Debug)]
enum Arrival {
    /// A frame that an attached sink matches, with the tag of that sink's rule.
    Steered(Index),
    /// `tag` picks any tag that the ring has used, whether it fits the frame or not.
    Valid { tag: Option<Index>, frame: Tuple },
}

fn step() -> impl Strategy<Value = Step> {
    let valid = (prop::option::weighted(0.8, any::<Index>()), frame_tuple());
    let arrival = prop_oneof![
        5 => any::<Index>().prop_map(Arrival::Steered),
        10 => valid.prop_map(|(tag, frame)| Arrival::Valid { tag, frame }),
    ];
    let attach = (sink_tuple(), prop::bool::weighted(0.15));
    prop_oneof![
        8 => attach.prop_map(|(tuple, refused)| Step::Attach { tuple, refused }),
        4 => any::<Index>().prop_map(Step::Detach),
        1 => any::<Index>().prop_map(Step::DetachAgain),
        1 => any::<Index>().prop_map(Step::ToggleFull),
        5 => vec(arrival, 1..BATCH).prop_map(Step::Arrive),
    ]
}

struct Attached {
    id: SinkId,
    tuple: Tuple,
    sink: FakeSink,
    owed: Vec<Payload>,
}

/// A table, and what it should hold.
struct Trial {
    table: Table,
    /// Oldest first.
    attached: Vec<Attached>,
    detached: Vec<SinkId>,
    rules: HashMap<FlowTag, FlowKey>,
    used_tags: Vec<FlowTag>,
    payloads: Payload,
    counts: Vec<u64>,
}

impl Trial {
    fn new() -> Self {
        Self {
            table: fake::table(),
            attached: Vec::new(),
            detached: Vec::new(),
            rules: HashMap::new(),
            used_tags: Vec::new(),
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
                assert!(self.table.detach(*pick.get(&self.detached)).is_none());
            }
            Step::ToggleFull(pick) if !self.attached.is_empty() => {
                pick.get(&self.attached).sink.0.full.update(|full| !full);
            }
            Step::Arrive(arrivals) => self.dispatch(arrivals),
            Step::Detach(_) | Step::DetachAgain(_) | Step::ToggleFull(_) => {}
        }
        self.compare();
    }

    fn attach(&mut self, tuple: Tuple, refused: bool) {
        let rule_key = tuple.key();
        let is_first = !self.rules.values().any(|key| *key == rule_key);
        let sink = FakeSink::default();
        let outcome = fake::attach(&mut self.table, rule_key, &sink, refused);
        if is_first && refused {
            assert_eq!(outcome, Err(REFUSAL));
            assert_eq!(Rc::strong_count(&sink.0), 1);
            return self.count(RingCounter::RulesRefused);
        }
        let (id, installed) = outcome.unwrap();
        assert_eq!(installed, is_first.then_some(id.tag()));
        if is_first {
            assert!(!self.rules.contains_key(&id.tag()));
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
        assert!(Rc::ptr_eq(&self.table.detach(id).unwrap().0, &sink.0));
        self.detached.push(id);
        if self.attached.iter().all(|other| other.id.tag() != id.tag()) {
            self.rules.remove(&id.tag());
            self.count(RingCounter::RulesRemoved);
        }
    }

    fn dispatch(&mut self, arrivals: Vec<Arrival>) {
        self.count(RingCounter::Batches);
        self.counts[RingCounter::Completions.index()] += arrivals.len() as u64;
        let tuples = Vec::from_iter(self.attached.iter().map(|sink| sink.tuple));
        let mut batch = Batch::new(&self.table, arrivals.len());
        for arrival in arrivals {
            let (tag, frame) = match arrival {
                Arrival::Steered(_) if self.attached.is_empty() => continue,
                Arrival::Steered(pick) => {
                    let sink = pick.get(&self.attached);
                    (Some(sink.id.tag()), sink.tuple.matching_frame())
                }
                Arrival::Valid { tag, frame } => {
                    let tag = tag.filter(|_| !self.used_tags.is_empty());
                    (tag.map(|pick| *pick.get(&self.used_tags)), frame)
                }
            };
            self.payloads += 1;
            // A tag is only a short cut: the key decides.
            let receivers = frame.receivers(&tuples);
            assert_eq!(
                batch.deliver(tag, &frame.key(), &self.payloads),
                !receivers.is_empty()
            );
            for sink in receivers {
                match self.attached[sink].sink.0.full.get() {
                    true => self.counts[RingCounter::DroppedSinkFull.index()] += 1,
                    false => self.attached[sink].owed.push(self.payloads),
                }
            }
        }
        batch.finish();
    }

    fn compare(&self) {
        assert_eq!(self.table.is_empty(), self.attached.is_empty());
        let mut listed = Vec::from_iter(self.table.sinks().map(|(key, id, _)| (key, id)));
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
            assert_eq!(self.table.stats.get(counter), count, "{counter:?}");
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
        steps in vec(step(), 0..80),
    ) {
        let mut trial = Trial::new();
        steps.into_iter().for_each(|step| trial.take(step));
        while !trial.attached.is_empty() {
            trial.detach(0);
            trial.compare();
        }
        prop_assert!(trial.rules.is_empty());
    }

    #[test]
    fn a_tag_has_24_bits_and_is_neither_all_zeros_nor_all_ones(
        top in prop_oneof![Just(0), Just(1), Just(254), Just(255), 0..1u32 << 16],
        index in prop_oneof![Just(0), Just(u16::MAX), any::<u16>()],
    ) {
        let bits = top << 16 | u32::from(index);
        let read = FlowTag::from_bits(bits).map(|tag| (tag.bits(), tag.index()));
        prop_assert_eq!(read, (1..255).contains(&top).then_some((bits, index.into())));
    }
}
