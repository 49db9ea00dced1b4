//! How one process tells the other which flows have news, and finds out who is asleep.
//!
//! A waiter arms its slot on each flow, enters its doorbell under that slot, looks once more and
//! sleeps. The partner changes a flow, takes the flow's slots, posts the flow's tag and takes the
//! slots' doorbells. Each step is fenced from the next, so one of the two always sees the other.

use std::iter;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

use super::atomic::{AtomicU64, fence};

/// How many threads of a process can sleep on borrowed flows at once.
pub const DOORBELLS: usize = if cfg!(loom) { 64 } else { 512 };
/// How many flows it can tell apart.
pub const TAGS: usize = 1 << 16;
const WAITER_SLOTS: usize = if cfg!(loom) { 2 } else { 64 };
const TAG_GROUPS: usize = if cfg!(loom) { 2 } else { TAGS / (64 * 64) };

/// A class of waiters. Those that share one only wake each other needlessly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaiterSlot(usize);

impl WaiterSlot {
    /// The service thread's, which has no doorbell under it. A flow that it has armed is **stirred**.
    pub const WATCHDOG: Self = Self(63);

    pub fn of(number: usize) -> Self {
        Self(number % WAITER_SLOTS.min(Self::WATCHDOG.0))
    }

    pub const fn bit(self) -> u64 {
        1 << self.0
    }
}

/// The waiter slots that want to hear of a flow's next change.
#[derive(Default)]
#[repr(transparent)]
pub struct WaiterSlots(AtomicU64);

impl WaiterSlots {
    pub fn arm(&self, slot: WaiterSlot) {
        self.0.fetch_or(1 << slot.0, AcqRel);
        fence(SeqCst);
    }

    #[inline]
    pub fn is_armed(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    #[inline]
    pub fn take(&self) -> u64 {
        take(&self.0)
    }

    /// For a change that is no arrival.
    pub fn take_all_but_the_watchdog(&self) -> u64 {
        self.0.fetch_and(WaiterSlot::WATCHDOG.bit(), AcqRel) & !WaiterSlot::WATCHDOG.bit()
    }
}

#[inline]
fn take(word: &AtomicU64) -> u64 {
    match word.load(Relaxed) {
        0 => 0,
        _ => word.swap(0, AcqRel),
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(lowest)
    })
}

/// A set of flow tag indexes. Unlike a queue it cannot overflow.
#[repr(C, align(128))]
pub struct TagSet {
    /// One bit for each word below.
    summary: [AtomicU64; TAG_GROUPS],
    words: [[AtomicU64; 64]; TAG_GROUPS],
}

impl TagSet {
    pub fn post(&self, index: usize) {
        let (group, word) = (index / (64 * 64) % TAG_GROUPS, index / 64 % 64);
        self.words[group][word].fetch_or(1 << (index % 64), AcqRel);
        self.summary[group].fetch_or(1 << word, AcqRel);
        fence(SeqCst);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.summary
            .iter()
            .fold(0, |any, group| any | group.load(Acquire))
            == 0
    }

    pub fn drain(&self, mut found: impl FnMut(usize)) {
        for (group, summary) in self.summary.iter().enumerate() {
            for word in set_bits(take(summary)) {
                let bits = set_bits(self.words[group][word].swap(0, AcqRel));
                bits.for_each(|bit| found((group * 64 + word) * 64 + bit));
            }
        }
    }
}

/// What one process of a pair is told.
#[repr(C)]
pub struct Mailbox {
    /// Flows with new bytes or new room, for whoever waits on them.
    pub activity: TagSet,
    /// Flows that are being given back, for the service thread.
    pub events: TagSet,
    sleepers: [[AtomicU64; DOORBELLS / 64]; WAITER_SLOTS],
    /// Flows that have had bytes since the watchdog armed them.
    pub stirs: TagSet,
    /// Not 0 while nobody looks at those without a notice.
    wants_notice: AtomicU64,
}

impl Mailbox {
    pub fn add_sleeper(&self, slot: WaiterSlot, doorbell: usize) {
        self.sleepers[slot.0][doorbell / 64].fetch_or(1 << (doorbell % 64), AcqRel);
        fence(SeqCst);
    }

    pub fn remove_sleeper(&self, slot: WaiterSlot, doorbell: usize) {
        self.sleepers[slot.0][doorbell / 64].fetch_and(!(1 << (doorbell % 64)), AcqRel);
    }

    pub fn ask_for_notice(&self) {
        self.wants_notice.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Says whether a notice has to follow.
    pub fn stir(&self, index: usize) -> bool {
        self.stirs.post(index);
        take(&self.wants_notice) != 0
    }

    /// Posts a flow's activity, and passes on each doorbell that sleeps under one of `slots`.
    pub fn announce(&self, index: usize, slots: u64, mut ring: impl FnMut(usize)) {
        self.activity.post(index);
        for word in 0..DOORBELLS / 64 {
            // Once each, even if the partner has entered every doorbell under every waiter slot.
            let slots = set_bits(slots).filter_map(|slot| self.sleepers.get(slot));
            let doorbells = slots.fold(0, |all, sleepers| all | take(&sleepers[word]));
            set_bits(doorbells).for_each(|bit| ring(word * 64 + bit));
        }
    }
}

#[cfg(all(test, loom))]
impl Default for Mailbox {
    fn default() -> Self {
        let tags = || TagSet {
            summary: Default::default(),
            words: std::array::from_fn(|_| std::array::from_fn(|_| AtomicU64::default())),
        };
        Self {
            activity: tags(),
            events: tags(),
            sleepers: Default::default(),
            stirs: tags(),
            wants_notice: Default::default(),
        }
    }
}
