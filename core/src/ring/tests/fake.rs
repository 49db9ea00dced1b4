//! Sinks and a device that only record what the table does with them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::proto::FlowKey;
use crate::ring::{Batch, FlowTag, Sink, SinkId, SteeringTable};
use crate::stats::{Reason, RingCounter, RingStats};

/// Payloads are told apart by number.
pub type Payload = usize;
pub type Table = SteeringTable<FakeSink>;

pub const REFUSAL: Reason = Reason::NoPrivilege;

pub fn table() -> Table {
    Table::new(RingStats::unpublished())
}

/// Also gives the tag of the rule that the device installed, if it did.
pub fn attach(
    table: &mut Table,
    key: FlowKey,
    sink: &FakeSink,
    refuses: bool,
) -> Result<(SinkId, Option<FlowTag>), Reason> {
    let mut installed = None;
    let install = |tag| (!refuses).then(|| installed = Some(tag)).ok_or(REFUSAL);
    Ok((table.attach(key, sink.clone(), None, install)?, installed))
}

/// Says whether any sink was owed it.
pub fn receive(table: &Table, tag: FlowTag, key: FlowKey, payload: Payload) -> bool {
    let mut batch = Batch::new(table, 1);
    let is_owed = batch.deliver(Some(tag), &key, &payload);
    batch.finish();
    is_owed
}

/// Clones share what they receive, so a test keeps one and attaches another.
#[derive(Clone, Default)]
pub struct FakeSink(pub Rc<Inbox>);

#[derive(Default)]
pub struct Inbox {
    pub full: Cell<bool>,
    unflushed: RefCell<Vec<Payload>>,
    pub received: RefCell<Vec<Payload>>,
}

impl Sink for FakeSink {
    type Payload<'a> = Payload;

    fn deliver(&self, payload: &Payload) -> Result<(), RingCounter> {
        if self.0.full.get() {
            return Err(RingCounter::DroppedSinkFull);
        }
        self.0.unflushed.borrow_mut().push(*payload);
        Ok(())
    }

    fn flush(&self) {
        self.0.received.borrow_mut().extend(self.0.unflushed.take());
    }
}
