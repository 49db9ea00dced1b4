//! One mapping with a slot for each of several flows between two processes.
//!
//! A handshake passes it, and its flow takes the first slot. Later flows are **offered** in the
//! others, or in one that both ends have left. A slot's state is a word in the first page.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use crate::sys::mapping::{self, Mapping, PAGE, create_sealed};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, lock};

pub const MOST_SLOTS: usize = 16;
/// A slot's own header ends before this.
pub(super) const DIRECTORY_OFFSET: usize = PAGE / 2;

/// In a state: which sides hold the slot, and whether it awaits the second.
const HOLDERS: u64 = 0b11;
const OFFERED: u64 = 0b100;
/// Above those are the client's port, and a number that tells one use of the slot from the next.
const PORT_SHIFT: u32 = 8;
const SERIAL: u64 = 1 << 32;

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Called before a fork. The child may need its flows' slots, and must not see later flows.
pub fn note_fork() {
    FORKS.fetch_add(1, SeqCst);
}

#[repr(C)]
struct Entry {
    state: AtomicU64,
    /// Of each side's socket.
    inodes: [AtomicU64; 2],
}

const _: () = assert!(DIRECTORY_OFFSET + size_of::<[Entry; MOST_SLOTS]>() <= PAGE);

pub struct Arena {
    mapping: Mapping,
    slot_bytes: usize,
    /// Ours, if it is shared with a partner.
    side: Option<usize>,
    /// The slots that this process uses, whatever the partner says.
    held: AtomicU32,
    /// How many there had been when it was mapped.
    forks: u64,
    /// In a forked child, which has one copy for all its flows.
    inherited: Mutex<Weak<Self>>,
}

/// An offer, as it was found.
#[derive(Clone, Copy)]
pub struct Sighting {
    index: usize,
    state: u64,
    /// What the client says its socket is.
    pub inode: u64,
}

impl Arena {
    fn new(mapping: Mapping, slot_bytes: usize, side: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            mapping,
            slot_bytes,
            side,
            held: AtomicU32::new(0),
            forks: FORKS.load(SeqCst),
            inherited: Mutex::default(),
        })
    }

    /// Gives the file to pass to the partner, and the first slot. Spare ones cost address space.
    pub fn create(slot_bytes: usize, slots: usize, side: usize) -> Result<(PrivateFd, Slot)> {
        let is_allowed = mapping::file_size_allowed((slots * slot_bytes) as u64);
        let slots = if is_allowed { affordable(slots) } else { 1 };
        let file = create_sealed("sockaccel-flow", slots * slot_bytes)?;
        let first = Self::open(&file, slot_bytes, side)?;
        first.entry().state.store(HOLDERS, Release);
        Ok((file, first))
    }

    /// Gives the first slot.
    pub fn open(file: &PrivateFd, slot_bytes: usize, side: usize) -> Result<Slot> {
        let mapping = Mapping::sealed_part(file, |size| {
            let slots = size / slot_bytes;
            (size.is_multiple_of(slot_bytes) && (1..=MOST_SLOTS).contains(&slots))
                .then(|| affordable(slots) * slot_bytes)
                .ok_or(Errno::PROTO)
        })?;
        Ok(Self::new(mapping, slot_bytes, Some(side & 1)).hold(0))
    }

    fn entries(&self) -> &[Entry] {
        let slots = MOST_SLOTS.min(self.mapping.size() / self.slot_bytes);
        // SAFETY: they lie within the first page, and any bits make atomics.
        let all: &[Entry; MOST_SLOTS] =
            unsafe { self.mapping.start().add(DIRECTORY_OFFSET).cast().as_ref() };
        &all[..slots]
    }

    fn own_bit(&self) -> u64 {
        self.side.map_or(0, |side| 1 << side)
    }

    /// From then on no slot of ours is used again.
    pub fn is_forked(&self) -> bool {
        self.forks != FORKS.load(SeqCst)
    }

    fn hold(self: &Arc<Self>, index: usize) -> Slot {
        self.held.fetch_or(1 << index, AcqRel);
        let arena = Arc::clone(self);
        Slot { arena, index }
    }

    /// Changes the state of a slot that we do not use, and holds it. Callers are serialised.
    fn take(self: &Arc<Self>, index: usize, seen: u64, next: u64) -> Option<Slot> {
        let state = &self.entries()[index].state;
        (self.held.load(Acquire) & 1 << index == 0
            && (state.compare_exchange(seen, next | self.own_bit(), AcqRel, Relaxed)).is_ok())
        .then(|| self.hold(index))
    }

    /// A free slot, with whatever its last flow has left there.
    pub fn reserve(self: &Arc<Self>) -> Option<Slot> {
        self.entries()
            .iter()
            .enumerate()
            .find_map(|(index, entry)| {
                let seen = entry.state.load(Acquire);
                let next = (seen & !(SERIAL - 1)).wrapping_add(SERIAL);
                (seen & HOLDERS == 0).then(|| self.take(index, seen, next))?
            })
    }

    /// The partner's offer for a connection from this port.
    pub fn find_offer(&self, port: u16) -> Option<Sighting> {
        let wanted = u64::from(port) << PORT_SHIFT | OFFERED | HOLDERS & !self.own_bit();
        self.entries()
            .iter()
            .enumerate()
            .find_map(|(index, entry)| {
                let state = entry.state.load(Acquire);
                (state & (SERIAL - 1) == wanted).then_some(Sighting {
                    index,
                    state,
                    inode: entry.inodes[1 - self.side?].load(Relaxed),
                })
            })
    }

    /// Fails if the offer has been withdrawn since. `inode` is our socket's.
    pub fn accept(self: &Arc<Self>, offer: Sighting, inode: u64) -> Option<Slot> {
        let slot = self.take(offer.index, offer.state, offer.state & !OFFERED)?;
        slot.entry().inodes[self.side?].store(inode, Release);
        Some(slot)
    }
}

fn affordable(slots: usize) -> usize {
    match slots > 1 && mapping::is_address_space_unlimited() {
        true => slots,
        false => 1,
    }
}

/// One flow's memory.
pub struct Slot {
    arena: Arc<Arena>,
    index: usize,
}

impl Slot {
    /// The whole of a mapping, which no other flow will use.
    pub fn alone(mapping: Mapping) -> Self {
        let slot_bytes = mapping.size();
        Arena::new(mapping, slot_bytes, None).hold(0)
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    fn entry(&self) -> &Entry {
        &self.arena.entries()[self.index]
    }

    fn offset(&self) -> usize {
        self.index * self.arena.slot_bytes
    }

    pub(super) fn size(&self) -> usize {
        self.arena.slot_bytes
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        // SAFETY: the slot is within the mapping.
        unsafe { self.arena.mapping.start().add(self.offset()) }
    }

    /// Zeroes its first `len` bytes.
    pub(super) fn clear(&self, len: usize) {
        const WORD: usize = size_of::<u64>();
        let words = &self.arena.mapping.words()[self.offset() / WORD..][..len.div_ceil(WORD)];
        words.iter().for_each(|word| word.store(0, Relaxed));
    }

    pub(super) fn punch(&self, range: std::ops::Range<usize>) {
        (self.arena.mapping).punch(self.offset() + range.start..self.offset() + range.end);
    }

    /// Shows the partner a reserved slot, for our socket with this port and inode.
    pub fn offer(&self, port: u16, inode: u64) {
        let (entry, side) = (self.entry(), self.arena.side.unwrap_or(0));
        entry.inodes[side].store(inode, Relaxed);
        (entry.state).fetch_or(u64::from(port) << PORT_SHIFT | OFFERED, AcqRel);
    }

    /// What the partner that has accepted it says its socket is.
    pub fn partners_inode(&self) -> u64 {
        self.entry().inodes[1 - self.arena.side.unwrap_or(0)].load(Acquire)
    }

    /// Whether the partner has left it, and no child of either can have it.
    pub fn is_ours_alone(&self) -> bool {
        self.entry().state.load(Acquire) & HOLDERS == self.arena.own_bit()
            && !self.arena.is_forked()
    }

    /// Lets forked children keep the memory.
    pub(super) fn keep_on_fork(&self) {
        self.arena.mapping.keep_on_fork();
    }

    /// In a forked child, which leaves the state to its parent.
    pub(super) fn inherit(&self) -> Option<Self> {
        let mut inherited = lock(&self.arena.inherited);
        let arena = match inherited.upgrade() {
            Some(arena) => arena,
            None => Arena::new(self.arena.mapping.inherit()?, self.arena.slot_bytes, None),
        };
        *inherited = Arc::downgrade(&arena);
        Some(arena.hold(self.index))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.arena.side.is_some() && !self.arena.is_forked() {
            self.arena.held.fetch_and(!(1 << self.index), AcqRel);
            self.entry().state.fetch_and(!self.arena.own_bit(), AcqRel);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The client's first slot, and the server's.
    fn pair(slots: usize) -> [Slot; 2] {
        let (file, first) = Arena::create(PAGE, slots, 0).unwrap();
        [first, Arena::open(&file, PAGE, 1).unwrap()]
    }

    #[test]
    fn a_slot_is_free_only_once_both_have_left_it() {
        let [client, server] = pair(1);
        let arena = Arc::clone(client.arena());
        drop(client);
        assert!(arena.reserve().is_none());
        drop(server);
        assert!(arena.reserve().is_some());
    }

    #[test]
    fn an_offer_is_accepted_once_and_not_after_its_withdrawal() {
        let [client, server] = pair(2);
        let (clients, servers) = (client.arena(), server.arena());
        let offer = |inode| clients.reserve().inspect(|slot| slot.offer(4000, inode));
        let withdrawn = offer(7).and_then(|_slot| servers.find_offer(4000)).unwrap();
        let offered = offer(8).unwrap();
        assert!(servers.accept(withdrawn, 9).is_none() && servers.find_offer(4001).is_none());
        let sighting = servers.find_offer(4000).unwrap();
        drop(servers.accept(sighting, 9).unwrap());
        assert_eq!((sighting.inode, offered.partners_inode()), (8, 9));
        assert!(servers.find_offer(4000).is_none());
    }

    #[test]
    fn a_partner_cannot_offer_a_slot_that_we_use() {
        let [client, server] = pair(1);
        client.entry().state.store(1, Relaxed);
        client.offer(4000, 7);
        let sighting = server.arena().find_offer(4000).unwrap();
        assert!(server.arena().accept(sighting, 9).is_none());
    }

    #[test]
    fn a_file_has_to_be_whole_slots_and_not_too_many() {
        for len in [0, PAGE, 3 * PAGE, 2 * PAGE * (MOST_SLOTS + 1)] {
            let file = create_sealed("test", len).unwrap();
            assert_eq!(Arena::open(&file, 2 * PAGE, 1).err(), Some(Errno::PROTO));
        }
    }
}
