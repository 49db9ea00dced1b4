//! What each kind of ring provides.

use arrayvec::ArrayVec;

use super::{DropCause, FlowTag};
use crate::proto::FlowKey;
use crate::sys;

/// The most completions that one poll takes.
pub const BATCH: usize = 32;

/// Something that arrived. It needs a tag, a key or both to reach a sink.
pub struct Completion<P> {
    /// The tag of the steering rule that matched, if the device reports tags.
    pub tag: Option<FlowTag>,
    /// The frame's own 5-tuple, if it has headers.
    pub key: Option<FlowKey>,
    pub payload: P,
}

/// The queues and steering rules of a NIC, or of whatever stands in for one.
pub trait Device {
    /// What the device needs to remove a rule again. Rules still installed when the ring goes are
    /// dropped, before the device is.
    type Rule;
    /// What a sink is given, such as a handle to a receive buffer.
    type Payload;

    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> sys::Result<Self::Rule>;

    fn remove(&mut self, rule: Self::Rule);

    /// Moves validated completions into `batch` until it is full or none are left.
    fn poll(&mut self, batch: &mut Batch<Self::Payload>);

    /// The key of the rule that steers `key`. Keys with the same answer share one rule, and the
    /// ring tells their frames apart by [`Completion::key`].
    fn rule_key(&self, key: &FlowKey) -> FlowKey {
        *key
    }

    /// Offered what no sink is owed. Returns whether it has found another way for it.
    fn pass_on(&self, _payload: &Self::Payload) -> bool {
        false
    }

    /// Takes back a batch's payloads, delivered or dropped, to refill the receive queue at once.
    fn refill(&mut self, _spent: impl Iterator<Item = Self::Payload>) {}
}

/// The completions of one poll.
pub struct Batch<P> {
    pub(super) completions: ArrayVec<Completion<P>, BATCH>,
    pub(super) rejected: ArrayVec<DropCause, BATCH>,
    pub(super) passed_on: usize,
    /// The length of its frames together, if it has frames.
    pub frame_bytes: usize,
}

impl<P> Batch<P> {
    pub(super) fn new() -> Self {
        Self {
            completions: ArrayVec::new(),
            rejected: ArrayVec::new(),
            passed_on: 0,
            frame_bytes: 0,
        }
    }

    /// Adds a completion. Ask [`Self::is_full`] before taking one from the device: a full batch
    /// loses it.
    #[inline]
    pub fn push(&mut self, completion: Completion<P>) {
        debug_assert!(!self.is_full());
        let _ = self.completions.try_push(completion);
    }

    /// Counts a completion that failed validation. It takes a place in the batch, so that a flood
    /// of bad frames cannot keep a poll going.
    #[inline]
    pub fn reject(&mut self, cause: DropCause) {
        debug_assert!(!self.is_full());
        let _ = self.rejected.try_push(cause);
    }

    /// Counts a completion that the device has dealt with itself, so that polling goes on.
    pub fn note_passed_on(&mut self) {
        self.passed_on += 1;
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= BATCH
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.completions.len() + self.rejected.len() + self.passed_on
    }
}
