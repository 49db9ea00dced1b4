//! What random histories are too short to reach: the end of generations and of indexes.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use super::fake::{self, FakeRing, FakeSink, Sharing};
use crate::proto::{FlowKey, Protocol};
use crate::ring::tag::LAST_GENERATION;
use crate::ring::{Completion, FlowTag, MAX_RULES, SinkId};
use crate::stats::RingCounter;
use crate::sys::Errno;

fn flow(number: usize) -> FlowKey {
    let remote = (Ipv4Addr::from_bits(number as u32), 9).into();
    FlowKey::connected(Protocol::Tcp, ([10, 0, 0, 1], 80).into(), remote)
}

fn attach(ring: &mut FakeRing, number: usize) -> SinkId {
    ring.attach(flow(number), FakeSink::default()).unwrap()
}

fn receive(ring: &mut FakeRing, tag: FlowTag, key: Option<FlowKey>, payload: usize) {
    let tag = Some(tag);
    let completion = Completion { tag, key, payload };
    ring.device_mut().arrivals.push_back(Some(completion));
    assert_eq!(ring.poll(), 1);
}

#[test]
fn a_tag_is_stale_until_its_generation_comes_round_and_then_the_key_decides() {
    let mut ring = fake::ring(Sharing::None);
    let first = attach(&mut ring, 0);
    ring.detach(first);
    let mut tags = HashSet::from([first.tag()]);
    for number in 1..LAST_GENERATION {
        let id = attach(&mut ring, number as usize);
        assert!(id.tag().index() == 0 && tags.insert(id.tag()));
        receive(&mut ring, first.tag(), None, 0);
        let stale = ring.stats().get(RingCounter::DroppedStaleTag);
        assert_eq!(stale, number.into());
        ring.detach(id);
    }

    let heir = FakeSink::default();
    let id = ring.attach(flow(999), heir.clone()).unwrap();
    assert_eq!(id.tag(), first.tag());
    assert!(ring.detach(first).is_none());
    receive(&mut ring, first.tag(), Some(flow(0)), 1);
    receive(&mut ring, first.tag(), Some(flow(999)), 2);
    assert_eq!(heir.0.received.take(), [2]);
    assert_eq!(ring.stats().get(RingCounter::DroppedNoSink), 1);
}

#[test]
fn a_full_table_refuses_new_rules_until_one_goes() {
    let mut ring = fake::ring(Sharing::None);
    let ids = Vec::from_iter((0..MAX_RULES).map(|number| attach(&mut ring, number)));
    let refused = ring.attach(flow(MAX_RULES), FakeSink::default());
    assert_eq!(refused, Err(Errno::NOSPC));
    assert_eq!(ring.stats().get(RingCounter::RulesRefused), 1);
    assert_eq!(attach(&mut ring, 5).tag(), ids[5].tag());

    ring.detach(ids[7]);
    assert_eq!(attach(&mut ring, MAX_RULES).tag().index(), 7);
    assert_eq!(ring.device().rules.len(), MAX_RULES);
}

#[test]
fn a_tag_past_the_end_of_the_table_is_stale() {
    let mut ring = fake::ring(Sharing::None);
    attach(&mut ring, 0);
    receive(&mut ring, FlowTag::first(MAX_RULES - 1).unwrap(), None, 0);
    assert_eq!(ring.stats().get(RingCounter::DroppedStaleTag), 1);
}

#[test]
fn a_refused_rule_uses_up_no_tag() {
    let tags = [false, true].map(|with_refusals| {
        let mut ring = fake::ring(Sharing::None);
        [0, 1].map(|number| {
            ring.device_mut().refuses = true;
            if with_refusals {
                assert!(ring.attach(flow(9), FakeSink::default()).is_err());
            }
            ring.device_mut().refuses = false;
            let id = attach(&mut ring, number);
            ring.detach(id);
            id.tag()
        })
    });
    assert_eq!(tags[0], tags[1]);
}
