//! What random histories are too short to reach: the end of the indexes.

use std::net::Ipv4Addr;

use super::fake::{self, FakeSink, Table, receive};
use crate::proto::{FlowKey, Protocol};
use crate::ring::{FlowTag, MAX_RULES, SinkId};
use crate::stats::{Reason, RingCounter};

fn flow(number: usize) -> FlowKey {
    let remote = (Ipv4Addr::from_bits(number as u32), 9).into();
    FlowKey::connected(Protocol::Tcp, ([10, 0, 0, 1], 80).into(), remote)
}

fn attach(table: &mut Table, number: usize) -> SinkId {
    fake::attach(table, flow(number), &FakeSink::default(), false)
        .unwrap()
        .0
}

#[test]
fn the_key_decides_when_another_rule_has_the_tag() {
    let mut table = fake::table();
    let first = attach(&mut table, 0);
    table.detach(first);
    assert!(!receive(&table, first.tag(), flow(0), 0));

    let heir = FakeSink::default();
    let (id, _) = fake::attach(&mut table, flow(999), &heir, false).unwrap();
    assert_eq!(id.tag(), first.tag());
    assert!(table.detach(first).is_none());
    assert!(!receive(&table, first.tag(), flow(0), 1));
    assert!(receive(&table, first.tag(), flow(999), 2));
    assert_eq!(heir.0.received.take(), [2]);
}

#[test]
fn a_full_table_refuses_new_rules_until_one_goes() {
    let mut table = fake::table();
    let ids = Vec::from_iter((0..MAX_RULES).map(|number| attach(&mut table, number)));
    let refused = fake::attach(&mut table, flow(MAX_RULES), &FakeSink::default(), false);
    assert_eq!(refused, Err(Reason::RuleRefused));
    assert_eq!(table.stats.get(RingCounter::RulesRefused), 1);
    assert_eq!(attach(&mut table, 5).tag(), ids[5].tag());

    table.detach(ids[7]);
    assert_eq!(attach(&mut table, MAX_RULES).tag().index(), 7);
}

#[test]
fn a_tag_past_the_end_of_the_table_names_nothing() {
    let (mut table, last) = (fake::table(), FlowTag::of(MAX_RULES - 1).unwrap());
    attach(&mut table, 0);
    assert!(table.sink_at(last.index()).is_none());
    assert!(receive(&table, last, flow(0), 0) && !receive(&table, last, flow(1), 0));
}

#[test]
fn a_refused_rule_uses_up_no_tag() {
    let tags = [false, true].map(|with_refusals| {
        let mut table = fake::table();
        [0, 1].map(|number| {
            if with_refusals {
                assert!(fake::attach(&mut table, flow(9), &FakeSink::default(), true).is_err());
            }
            let id = attach(&mut table, number);
            table.detach(id);
            id.tag()
        })
    });
    assert_eq!(tags[0], tags[1]);
}
