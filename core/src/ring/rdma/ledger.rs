//! Where the messages on a control connection end, in memory that the guardian shares. It may go
//! on after a dead process only if the kernel's count of written bytes is at such a boundary.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::message::VERSION;
use crate::sys::mapping::{self, Mapping, PAGE};
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result};

const VERSION_WORD: usize = 0;
/// The last boundary that the kernel is known to have reached, and the one that it is being taken to.
const REACHED: usize = 1;
const INTENDED: usize = 2;

pub struct ControlLedger {
    memory: Mapping,
    /// As the kernel counts.
    written: u64,
}

impl ControlLedger {
    /// The kernel has taken `written` bytes, and a message ends `unwritten` after them.
    pub fn create(written: u64, unwritten: usize) -> Result<(Self, PrivateFd)> {
        let file = mapping::create_sealed("sockaccel-rdma-control", PAGE)?;
        let memory = Mapping::sealed(&file, PAGE)?;
        let ledger = Self { memory, written };
        ledger.word(VERSION_WORD).store(VERSION.into(), Release);
        for boundary in [REACHED, INTENDED] {
            (ledger.word(boundary)).store(written + unwritten as u64, Release);
        }
        Ok((ledger, file))
    }

    /// For the guardian, which can speak only for a process of its own version.
    pub fn open(file: BorrowedFd<'_>) -> Result<Self> {
        let file = Registry::lock().duplicate(file)?;
        let memory = Mapping::sealed(&file, PAGE)?;
        let ledger = Self { memory, written: 0 };
        let is_ours = ledger.word(VERSION_WORD).load(Acquire) == u64::from(VERSION);
        is_ours.then_some(ledger).ok_or(Errno::PROTO)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.memory.words()[index]
    }

    /// Called before the kernel is offered `len` bytes that end with a message.
    pub fn intend(&self, len: usize) {
        if self.word(INTENDED).load(Acquire) == self.written {
            self.word(REACHED).store(self.written, Release);
        }
        (self.word(INTENDED)).store(self.written + len as u64, Release);
    }

    pub fn count(&mut self, sent: usize) {
        self.written += sent as u64;
    }

    pub fn is_boundary(&self, written: u64) -> bool {
        [REACHED, INTENDED]
            .iter()
            .any(|&boundary| self.word(boundary).load(Acquire) == written)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn open(file: &PrivateFd) -> Result<ControlLedger> {
        let copy = file.with(|fd| rustix::io::dup(fd)).unwrap();
        ControlLedger::open(copy.as_fd())
    }

    #[test]
    fn only_the_end_of_a_message_is_a_boundary() {
        let (mut ledger, file) = ControlLedger::create(1, 0).unwrap();
        let guardians = open(&file).unwrap();
        let boundaries = || Vec::from_iter((0..100).filter(|&at| guardians.is_boundary(at)));
        assert_eq!(boundaries(), [1]);
        ledger.intend(20);
        assert_eq!(boundaries(), [1, 21]);
        ledger.count(20);
        ledger.intend(30);
        assert_eq!(boundaries(), [21, 51]);
        ledger.count(10);
        ledger.intend(20 + 12);
        assert_eq!(boundaries(), [21, 63]);
    }

    #[test]
    fn another_version_is_refused() {
        let (ledger, file) = ControlLedger::create(0, 0).unwrap();
        ledger.word(VERSION_WORD).fetch_add(1, Release);
        assert_eq!(open(&file).err(), Some(Errno::PROTO));
    }
}
