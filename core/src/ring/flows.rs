//! The flows of a ring that joins two processes, and how their news reaches their sockets.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{Batch, Completion, Device, DropCause, FlowOwner, FlowTag, Ring, Sink, SinkId};
use crate::proto::FlowKey;
use crate::shm::mailbox::TagSet;
use crate::stats::RingStats;
use crate::sys::{Errno, Result, lock};

impl Sink<()> for Arc<dyn FlowOwner> {
    fn deliver(&self, (): &()) -> std::result::Result<(), DropCause> {
        self.on_activity();
        Ok(())
    }

    fn socket_number(&self) -> Option<usize> {
        self.number()
    }
}

/// Stands in for a NIC: a completion is a tag index that was posted in the mailbox.
#[derive(Default)]
struct Postings {
    tags: FxHashMap<usize, FlowTag>,
    collected: VecDeque<usize>,
}

impl Device for Postings {
    type Rule = usize;
    type Payload = ();

    fn install(&mut self, _: &FlowKey, tag: FlowTag) -> Result<usize> {
        self.tags.insert(tag.index(), tag);
        Ok(tag.index())
    }

    fn remove(&mut self, index: usize) {
        self.tags.remove(&index);
    }

    fn poll(&mut self, batch: &mut Batch<()>) {
        while !batch.is_full()
            && let Some(index) = self.collected.pop_front()
        {
            match self.tags.get(&index) {
                Some(&tag) => batch.push(Completion {
                    tag: Some(tag),
                    key: None,
                    payload: (),
                }),
                None => batch.reject(DropCause::StaleTag),
            }
        }
    }
}

struct Table {
    ring: Ring<Postings, Arc<dyn FlowOwner>>,
    /// For the service thread, which must not call an owner with the ring locked.
    owners: FxHashMap<usize, Arc<dyn FlowOwner>>,
}

pub struct Flows(Mutex<Table>);

impl Flows {
    pub fn new(stats: RingStats) -> Self {
        Self(Mutex::new(Table {
            ring: Ring::new(Postings::default(), stats),
            owners: FxHashMap::default(),
        }))
    }

    pub fn attach(&self, key: FlowKey, owner: Arc<dyn FlowOwner>) -> Result<SinkId> {
        let mut flows = lock(&self.0);
        // Two sinks of one key would share a tag. An earlier borrow's leaves in a moment.
        let sink = flows.ring.attach(key, Arc::clone(&owner))?;
        if flows.owners.contains_key(&sink.tag().index()) {
            flows.ring.detach(sink);
            return Err(Errno::EXIST);
        }
        flows.owners.insert(sink.tag().index(), owner);
        Ok(sink)
    }

    pub fn detach(&self, sink: SinkId) {
        let mut flows = lock(&self.0);
        if flows.ring.detach(sink).is_some() {
            flows.owners.remove(&sink.tag().index());
        }
    }

    /// Tells the owners of the flows that have had activity.
    pub fn dispatch(&self, activity: &TagSet) {
        let ring = &mut lock(&self.0).ring;
        let collected = &mut ring.device_mut().collected;
        activity.drain(|index| collected.push_back(index));
        while ring.poll() > 0 {}
    }

    pub fn on_event(&self, index: usize) {
        let owner = lock(&self.0).owners.get(&index).cloned();
        if let Some(owner) = owner {
            owner.on_event();
        }
    }

    pub fn on_event_for_all(&self) {
        let owners: Vec<_> = lock(&self.0).owners.values().cloned().collect();
        owners.iter().for_each(|owner| owner.on_event());
    }
}
