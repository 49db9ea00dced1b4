//! The **debts** of a process's sockets: originals that are still to come, of which a socket has had
//! the NIC's copy.
//!
//! Whoever meets such an original repays the debt and drops it. That is the process, or else a filter
//! just before the kernel would queue it: when the ring buffer is full, and after a give-back.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Duration;

use rustix::mm::ProtFlags;

use super::assembler::Register::{self, R0, R1, R2, R8, R9, Stack};
use super::assembler::Test::{Above, Differs, Equal};
use super::assembler::Width::{U32, U64};
use super::assembler::{Assembler, Helper, Label};
use super::clock_offset::ClockOffset;
use super::fingerprint::{self, FINGERPRINT};
use super::record_writer::CONTEXT;
use super::socket_filter::{CONTEXT_PACKET_TYPE, DROP, KEEP};
use super::{ProgramKind, create_shared_array, load};
use crate::proto::tcp::Micros;
use crate::sys::Result;
use crate::sys::mapping::Mapping;
use crate::sys::private_fd::{PrivateFd, Registry};

/// After about this long an original is taken for lost, and an equal datagram for a new one.
pub const DEBT_LIFETIME: Duration = Duration::from_nanos(LIFETIME_TICKS << TICK_BITS);

const BUCKETS: usize = 1024;
/// They fill a cache line.
const SLOTS: usize = 8;
const BYTES: usize = BUCKETS * SLOTS * size_of::<u64>();

// A slot has the upper half of a key, the tick of its last copy, and a count.
const TAG_SHIFT: u32 = 32;
const TICK_SHIFT: u32 = 8;
const TICK_MASK: u64 = (1 << 24) - 1;
const COUNT_MASK: u64 = 0xff;
/// Of the steady clock's nanoseconds.
const TICK_BITS: u32 = 28;
const LIFETIME_TICKS: u64 = 32;
/// Spreads a socket's cookie over the key.
const COOKIE_FACTOR: u64 = 0xd6e8_feb8_6659_fd93;

/// One datagram, for one socket.
#[derive(Clone, Copy)]
pub struct Debt(u64);

impl Debt {
    pub fn new(cookie: u64, fingerprint: u64) -> Self {
        Self(fingerprint.wrapping_add(cookie.wrapping_mul(COOKIE_FACTOR)))
    }

    fn is_in(self, slot: u64) -> bool {
        (slot ^ self.0) >> TAG_SHIFT == 0
    }
}

fn tick_of(time: Micros) -> u64 {
    (time * 1000) >> TICK_BITS & TICK_MASK
}

/// Another thread's clock may be a tick ahead.
fn count_of(slot: u64, now: Micros) -> u64 {
    let age = (tick_of(now) + 1).wrapping_sub(slot >> TICK_SHIFT) & TICK_MASK;
    (slot & COUNT_MASK) * u64::from(age <= LIFETIME_TICKS)
}

pub struct Debts(Mapping);

impl Debts {
    /// Also gives the filter that repays them. It needs no process, and Linux 5.12.
    pub(super) fn with_filter() -> Result<(Self, PrivateFd)> {
        let map = create_shared_array(BYTES / BUCKETS, BUCKETS)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let table = map.with(|fd| Mapping::of_map(fd, 0, BYTES, access))?;
        let clock_offset = ClockOffset::read();
        let mut registry = Registry::lock();
        let code = filter(registry.borrow(&map)?, clock_offset).finish();
        let filter = registry.adopt(load(ProgramKind::SocketFilter, &code)?)?;
        Ok((Self(table), filter))
    }

    #[cfg(test)]
    pub fn without_filter() -> Self {
        Self(Mapping::private(BYTES).unwrap())
    }

    fn bucket(&self, debt: Debt) -> &[AtomicU64] {
        &self.0.words()[debt.0 as usize % BUCKETS * SLOTS..][..SLOTS]
    }

    fn find(&self, debt: Debt) -> Option<&AtomicU64> {
        (self.bucket(debt).iter()).find(|slot| debt.is_in(slot.load(Acquire)))
    }

    /// Says whether there was room.
    pub fn incur(&self, debt: Debt, now: Micros) -> bool {
        let fresh = debt.0 >> TAG_SHIFT << TAG_SHIFT | tick_of(now) << TICK_SHIFT;
        let add = |old: u64| match count_of(old, now) {
            0 => Some(fresh + 1),
            count => (debt.is_in(old) && count < COUNT_MASK).then_some(fresh + count + 1),
        };
        let add_to = |slot: &AtomicU64| slot.fetch_update(AcqRel, Acquire, add).is_ok();
        (self.find(debt)).map_or_else(|| self.bucket(debt).iter().any(add_to), add_to)
    }

    /// Says whether an original is to be dropped. One that `is_awaited` is, however late it has been
    /// read, unless the filter has dropped an equal one in its place.
    pub fn repay(&self, debt: Debt, is_awaited: bool, now: Micros) -> bool {
        let subtract = |old: u64| {
            let is_due = count_of(old, now) > 0 || is_awaited && old & COUNT_MASK > 0;
            (debt.is_in(old) && is_due).then(|| old - 1)
        };
        let take = |slot: &AtomicU64| slot.fetch_update(AcqRel, Acquire, subtract).is_ok();
        self.find(debt).map_or(is_awaited, take)
    }
}

fn filter(table: BorrowedFd<'_>, clock_offset: ClockOffset) -> Assembler {
    const KEY: Register = FINGERPRINT;
    const BUCKET: Register = R8;
    const NEXT_TICK: Register = R9;
    let (mut code, mut keep) = (Assembler::default(), Label::default());
    code.set(CONTEXT, R1);
    code.load(U32, R1, CONTEXT_PACKET_TYPE);
    code.jump_if(R1, Differs, i32::from(libc::PACKET_MULTICAST), &mut keep);
    fingerprint::compute(&mut code, &mut keep);
    code.set(R1, CONTEXT);
    code.call(Helper::SocketCookie);
    code.set_wide(R1, COOKIE_FACTOR);
    code.multiply(R0, R1);
    code.add(KEY, R0);
    code.call(Helper::SteadyTime);
    code.set_wide(R1, clock_offset.0.cast_unsigned());
    code.add(R0, R1);
    code.shift_right(R0, TICK_BITS);
    code.set_sum(NEXT_TICK, R0, 1);
    code.set(R1, KEY);
    code.mask(R1, BUCKETS as i32 - 1);
    code.store(U32, (Stack, -8), R1);
    code.look_up(table, (Stack, -8));
    code.jump_if(R0, Equal, 0, &mut keep);
    code.set(BUCKET, R0);
    // The second round is for a slot that the process has changed meanwhile.
    for index in (0..SLOTS).chain(0..SLOTS) {
        let (slot, mut next) = ((BUCKET, 8 * index as i16), Label::default());
        code.load(U64, R0, slot);
        code.set(R1, R0);
        code.xor(R1, KEY);
        code.shift_right(R1, TAG_SHIFT);
        code.jump_if(R1, Differs, 0, &mut next);
        code.set(R1, R0);
        code.mask(R1, COUNT_MASK as i32);
        code.jump_if(R1, Equal, 0, &mut next);
        code.set(R2, R0);
        code.shift_right(R2, TICK_SHIFT);
        code.set(R1, NEXT_TICK);
        code.subtract(R1, R2);
        code.mask(R1, TICK_MASK as i32);
        code.jump_if(R1, Above, LIFETIME_TICKS as i32, &mut next);
        code.set(R2, R0);
        code.set_sum(R1, R0, -1);
        code.compare_and_swap(slot, R1);
        code.jump_if(R0, Differs, R2, &mut next);
        code.exit(DROP);
        code.place(next);
    }
    code.place(keep);
    code.exit(KEEP);
    code
}
