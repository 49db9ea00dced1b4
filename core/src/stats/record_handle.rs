//! A record in use.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use super::format::{encode_address, encode_text, record};
use super::store::{Slot, Store, copy};
use super::{Counter, Summary};
use crate::sys::per_process::Incarnation;

/// Its record is not mapped in a forked child, which may only drop it.
pub(super) struct RecordHandle {
    slot: Slot,
    store: &'static Store,
    owner: Incarnation,
}

impl RecordHandle {
    /// The kind is written last, so that readers do not see a half-made record.
    pub fn new(store: &'static Store, kind: u64, fields: &[(usize, u64)]) -> Self {
        let handle = Self::unseen(store, fields);
        handle.set(record::KIND, kind);
        handle
    }

    /// Readers pass it over until it is given a kind.
    pub fn unseen(store: &'static Store, fields: &[(usize, u64)]) -> Self {
        let handle = Self {
            slot: store.take(),
            store,
            owner: Incarnation::current(),
        };
        handle.set(record::SERIAL, handle.serial());
        for &(position, value) in fields {
            handle.set(position, value);
        }
        handle
    }

    pub fn store(&self) -> &'static Store {
        self.store
    }

    pub fn serial(&self) -> u64 {
        self.slot.serial
    }

    pub fn copy(&self) -> [u64; record::WORDS] {
        copy(self.slot.record)
    }

    /// See [`Store::book`].
    pub fn book(&self, socket: Summary<'_>) {
        self.store.book(self.slot.record, socket);
    }

    pub fn set(&self, position: usize, value: u64) {
        self.slot.record[position].store(value, Release);
    }

    /// Goes backwards, because the first word says whether there is an address.
    pub fn set_address(&self, positions: Range<usize>, address: Option<SocketAddr>) {
        for (position, value) in positions.zip(encode_address(address)).rev() {
            self.set(position, value);
        }
    }

    /// Cuts off what does not fit.
    pub fn set_text(&self, positions: Range<usize>, text: &str) {
        let words = encode_text(text.as_bytes()).chain(std::iter::repeat(0));
        (positions.zip(words)).for_each(|(position, word)| self.set(position, word));
    }

    #[inline]
    pub fn counter(&self, counter: impl Counter) -> &AtomicU64 {
        &self.slot.record[record::COUNTERS + counter.index()]
    }
}

impl Drop for RecordHandle {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.store.release(self.slot);
        }
    }
}
