//! Handing a batch of frames to their sinks.

use super::{FlowTag, SteeringTable};
use crate::proto::FlowKey;
use crate::stats::RingCounter;

/// The most completions that one poll takes.
pub const BATCH: usize = 32;

/// Where a flow's frames go.
pub trait Sink {
    type Payload<'a>;

    /// The sinks of a multicast group all see the same payload. A drop names its counter.
    fn deliver(&self, payload: &Self::Payload<'_>) -> Result<(), RingCounter>;

    /// Called after each run of deliveries, for what need not be done after every one.
    fn flush(&self);
}

/// The deliveries of one poll. [`Self::finish`] has to follow them.
pub struct Batch<'t, S> {
    table: &'t SteeringTable<S>,
    unflushed: Option<&'t S>,
}

impl<'t, S: Sink> Batch<'t, S> {
    #[inline]
    pub fn new(table: &'t SteeringTable<S>, completions: usize) -> Self {
        table.stats.add_alone(RingCounter::Batches, 1);
        table
            .stats
            .add_alone(RingCounter::Completions, completions as u64);
        Self {
            table,
            unflushed: None,
        }
    }

    /// Says whether any sink is owed it. `tag` is that of the rule that matched, if the device
    /// reports tags.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        tag: Option<FlowTag>,
        key: &FlowKey,
        payload: &S::Payload<'_>,
    ) -> bool {
        let table = self.table;
        table.steer(
            tag,
            key,
            #[inline(always)]
            |sink| self.deliver_to(sink, payload),
        )
    }

    /// The same for the one sink that `is_meant`.
    pub fn deliver_where(
        &mut self,
        is_meant: impl Fn(&S) -> bool,
        key: &FlowKey,
        payload: &S::Payload<'_>,
    ) -> bool {
        let sink = self.table.covering(key).find(|sink| is_meant(sink));
        sink.map(|sink| self.deliver_to(sink, payload)).is_some()
    }

    #[inline(always)]
    fn deliver_to(&mut self, sink: &'t S, payload: &S::Payload<'_>) {
        let last = self.unflushed.replace(sink);
        if let Some(other) = last.filter(|&last| !std::ptr::eq(last, sink)) {
            other.flush();
        }
        if let Err(counter) = sink.deliver(payload) {
            self.table.stats.add(counter, 1);
        }
    }

    #[inline]
    pub fn finish(self) {
        self.unflushed.inspect(|sink| sink.flush());
    }
}
