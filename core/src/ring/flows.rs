//! The flows of a ring that joins two processes, and how their news reaches their sockets.

use std::sync::{Arc, Mutex};

use super::{BATCH, FlowOwner, SinkId, SteeringTable};
use crate::proto::FlowKey;
use crate::shm::mailbox::TagSet;
use crate::stats::{Reason, RingCounter, RingStats};
use crate::sys::{Errno, Result, lock};

pub struct Flows(Mutex<SteeringTable<Arc<dyn FlowOwner>>>);

impl Flows {
    pub fn new(stats: RingStats) -> Self {
        Self(Mutex::new(SteeringTable::new(stats)))
    }

    pub fn attach(&self, key: FlowKey, owner: Arc<dyn FlowOwner>) -> Result<SinkId> {
        let (mut table, number) = (lock(&self.0), owner.number());
        // Two sinks of one key would share a tag. An earlier borrow's leaves in a moment.
        if table.has(&key) {
            return Err(Errno::EXIST);
        }
        (table.attach(key, owner, number, |_| Ok::<_, Reason>(()))).map_err(|_| Errno::NOSPC)
    }

    pub fn detach(&self, sink: SinkId) {
        lock(&self.0).detach(sink);
    }

    /// Tells the owners of the flows that have had activity.
    pub fn dispatch(&self, activity: &TagSet) {
        let (table, mut posted) = (lock(&self.0), 0_u64);
        activity.drain(|index| {
            posted += 1;
            match table.sink_at(index) {
                Some(owner) => owner.on_activity(),
                None => table.stats.add(RingCounter::DroppedStaleTag, 1),
            }
        });
        table
            .stats
            .add_alone(RingCounter::Batches, posted.div_ceil(BATCH as u64));
        table.stats.add_alone(RingCounter::Completions, posted);
    }

    pub fn stir(&self, stirs: &TagSet) {
        if !stirs.is_empty() {
            let table = lock(&self.0);
            stirs.drain(|index| {
                table
                    .sink_at(index)
                    .into_iter()
                    .for_each(|owner| owner.on_stir())
            });
        }
    }

    pub fn on_event(&self, index: usize) {
        let owner = lock(&self.0).sink_at(index).cloned();
        if let Some(owner) = owner {
            owner.on_event();
        }
    }

    pub fn on_event_for_all(&self) {
        let owners = Vec::from_iter(lock(&self.0).sinks().map(|(.., owner)| Arc::clone(owner)));
        owners.iter().for_each(|owner| owner.on_event());
    }
}
