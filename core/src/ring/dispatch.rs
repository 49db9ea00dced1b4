//! Polling a device and handing what arrived to sinks.

use rustc_hash::FxHashMap;

use super::steering::{SinkId, SteeringTable};
use super::{Batch, Device};
use crate::proto::FlowKey;
use crate::stats::{Listing, Matched, RingCounter, RingStats};
use crate::sys;
use crate::sys::fault::{self, Step};

/// Why a completion did not reach a sink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropCause {
    /// No sink's key matches.
    NoSink,
    /// Its rule has been removed, and it has no key to go by.
    StaleTag,
    /// The sink has no room.
    SinkFull,
    /// It failed validation.
    Malformed,
    Checksum,
    /// It is for another MAC address or VLAN.
    Foreign,
    /// It is sound, but not something that the ring delivers.
    Unsupported,
    /// TCP's own checks refuse it.
    Unacceptable,
}

impl DropCause {
    pub(super) fn counter(self) -> RingCounter {
        match self {
            Self::NoSink => RingCounter::DroppedNoSink,
            Self::StaleTag => RingCounter::DroppedStaleTag,
            Self::SinkFull => RingCounter::DroppedSinkFull,
            Self::Malformed => RingCounter::DroppedMalformed,
            Self::Checksum => RingCounter::DroppedChecksum,
            Self::Foreign => RingCounter::DroppedForeign,
            Self::Unsupported => RingCounter::DroppedUnsupported,
            Self::Unacceptable => RingCounter::DroppedUnacceptable,
        }
    }
}

/// Where a flow's completions go.
pub trait Sink<P> {
    /// The sinks of a multicast group all see the same payload.
    fn deliver(&self, payload: &P) -> Result<(), DropCause>;

    /// Called after each run of deliveries, for what need not be done after every one.
    fn flush(&self) {}

    /// The number of its socket, under which `accel stats` lists it.
    fn socket_number(&self) -> Option<usize> {
        None
    }
}

/// A device and its steering table. It has no lock of its own.
pub struct Ring<D: Device, S: Sink<D::Payload>> {
    // Rules and payloads may refer to the device, so they are dropped first.
    table: SteeringTable<D::Rule, S>,
    batch: Batch<D::Payload>,
    device: D,
    /// By the serial of the sink.
    listings: FxHashMap<u64, Listing>,
    stats: RingStats,
}

impl<D: Device, S: Sink<D::Payload>> Ring<D, S> {
    pub fn new(device: D, stats: RingStats) -> Self {
        Self {
            table: SteeringTable::new(),
            batch: Batch::new(),
            device,
            listings: FxHashMap::default(),
            stats,
        }
    }

    /// Steers `key` to `sink`. Of several sinks of one key, the newest gets unicast, as on Linux.
    ///
    /// Fails with the device's error, or with ENOSPC past [`super::MAX_RULES`], and then changes
    /// nothing.
    pub fn attach(&mut self, key: FlowKey, sink: S) -> sys::Result<SinkId> {
        let rule_key = self.device.rule_key(&key);
        let owner = sink.socket_number();
        let id = (self.table)
            .attach(key, rule_key, sink, |tag| {
                fault::check(Step::Rule)?;
                let rule = self.device.install(&rule_key, tag)?;
                self.stats.add(RingCounter::RulesInstalled, 1);
                Ok(rule)
            })
            .inspect_err(|_| self.stats.add(RingCounter::RulesRefused, 1))?;
        if let Some(owner) = owner {
            let [rule, sink] = [rule_key, key].map(|key| Matched {
                protocol: key.protocol(),
                local: key.local(),
                remote: key.remote(),
            });
            let listing = self.stats.list_sink(owner, id.tag().index(), rule, sink);
            self.listings.insert(id.serial, listing);
        }
        Ok(id)
    }

    /// Returns the sink, or `None` if it has left already.
    pub fn detach(&mut self, id: SinkId) -> Option<S> {
        self.listings.remove(&id.serial);
        self.table.detach(id, |rule| {
            self.device.remove(rule);
            self.stats.add(RingCounter::RulesRemoved, 1);
        })
    }

    /// Dispatches one batch, and returns how many completions it had, dropped ones included.
    #[inline]
    pub fn poll(&mut self) -> usize {
        if !self.batch.completions.is_empty() {
            // A panic has left them, and some may have been delivered already.
            self.refill();
        }
        self.device.poll(&mut self.batch);
        let taken = self.batch.len();
        if taken > 0 {
            self.stats.add_alone(RingCounter::Batches, 1);
            self.stats.add_alone(RingCounter::Completions, taken as u64);
            let bytes = std::mem::take(&mut self.batch.frame_bytes) as u64;
            self.stats.add_alone(RingCounter::FrameBytesReceived, bytes);
            self.dispatch();
        }
        taken
    }

    fn dispatch(&mut self) {
        let count_drop = |cause: DropCause| self.stats.add(cause.counter(), 1);
        self.batch.rejected.drain(..).for_each(count_drop);
        self.batch.passed_on = 0;
        let mut unflushed: Option<&S> = None;
        for completion in &self.batch.completions {
            let steered = self.table.steer(
                completion.tag,
                completion.key.as_ref(),
                #[inline(always)]
                |sink| {
                    if let Some(other) = unflushed
                        .replace(sink)
                        .filter(|&last| !std::ptr::eq(last, sink))
                    {
                        other.flush();
                    }
                    S::deliver(sink, &completion.payload).unwrap_or_else(count_drop);
                },
            );
            if let Err(cause) = steered
                && !self.device.pass_on(&completion.payload)
            {
                count_drop(cause);
            }
        }
        unflushed.inspect(|sink| sink.flush());
        self.refill();
    }

    #[inline]
    fn refill(&mut self) {
        let spent = self.batch.completions.drain(..);
        self.device.refill(spent.map(|done| done.payload));
    }

    /// Every sink that is attached, with its key.
    pub fn sinks(&self) -> Vec<(FlowKey, SinkId)> {
        self.table.sinks()
    }

    /// Whether no sink is attached.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn stats(&self) -> &RingStats {
        &self.stats
    }

    pub fn device(&self) -> &D {
        &self.device
    }

    pub fn device_mut(&mut self) -> &mut D {
        &mut self.device
    }
}
