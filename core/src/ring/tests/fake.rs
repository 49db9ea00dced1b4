//! A device and sinks that only record what the ring does with them.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use crate::proto::FlowKey;
use crate::ring::{Batch, Completion, Device, DropCause, FlowTag, Ring, Sink};
use crate::stats::RingStats;
use crate::sys::{Errno, Result};

/// Payloads are told apart by number.
pub type Payload = usize;
pub type FakeRing = Ring<FakeDevice, FakeSink>;

/// Which keys the device steers with one rule.
#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    None,
    /// Keys with the same local address and port.
    ByLocalEnd,
    /// Keys with the same local address.
    ByLocalAddress,
}

impl Sharing {
    pub fn rule_key(self, key: &FlowKey) -> FlowKey {
        match self {
            Self::None => *key,
            Self::ByLocalEnd => FlowKey::bound(key.protocol(), key.local()),
            Self::ByLocalAddress => FlowKey::bound(key.protocol(), (key.local().ip(), 0).into()),
        }
    }
}

pub struct FakeDevice {
    sharing: Sharing,
    pub refuses: bool,
    pub rules: HashMap<FlowTag, FlowKey>,
    /// `None` is a frame that fails validation.
    pub arrivals: VecDeque<Option<Completion<Payload>>>,
    /// The payloads of each call.
    pub refills: Vec<Vec<Payload>>,
}

pub const REFUSAL: Errno = Errno::PERM;

pub fn ring(sharing: Sharing) -> FakeRing {
    let device = FakeDevice {
        sharing,
        refuses: false,
        rules: HashMap::new(),
        arrivals: VecDeque::new(),
        refills: Vec::new(),
    };
    Ring::new(device, RingStats::unpublished())
}

impl Device for FakeDevice {
    type Rule = FlowTag;
    type Payload = Payload;

    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> Result<FlowTag> {
        if self.refuses {
            return Err(REFUSAL);
        }
        assert_eq!(self.rules.insert(tag, *key), None, "{tag:?} is in use");
        Ok(tag)
    }

    fn remove(&mut self, rule: FlowTag) {
        assert!(self.rules.remove(&rule).is_some());
    }

    fn poll(&mut self, batch: &mut Batch<Payload>) {
        while !batch.is_full() {
            match self.arrivals.pop_front() {
                Some(Some(completion)) => batch.push(completion),
                Some(None) => batch.reject(DropCause::Malformed),
                None => break,
            }
        }
    }

    fn rule_key(&self, key: &FlowKey) -> FlowKey {
        self.sharing.rule_key(key)
    }

    fn refill(&mut self, spent: impl Iterator<Item = Payload>) {
        self.refills.push(spent.collect());
    }
}

/// Clones share what they receive, so a test keeps one and attaches another.
#[derive(Clone, Default)]
pub struct FakeSink(pub Rc<Inbox>);

#[derive(Default)]
pub struct Inbox {
    pub full: Cell<bool>,
    pub received: RefCell<Vec<Payload>>,
}

impl Sink<Payload> for FakeSink {
    fn deliver(&self, payload: &Payload) -> std::result::Result<(), DropCause> {
        if self.0.full.get() {
            return Err(DropCause::SinkFull);
        }
        self.0.received.borrow_mut().push(*payload);
        Ok(())
    }
}
