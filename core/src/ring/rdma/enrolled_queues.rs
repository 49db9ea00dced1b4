//! A flow's queues as the guardian holds them. It maps them only after the process's death.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use super::last_words::write_last_words;
use super::message::Tag;
use crate::guardian::Tuple;
use crate::proto::Protocol;
use crate::ring::channel::fitting_capacity;
use crate::shm::queues::Queues;
use crate::sys::private_fd::Registry;
use crate::sys::{Errno, Result, sock_diag};

pub struct EnrolledQueues {
    file: OwnedFd,
    capacity: usize,
    tuple: Tuple,
    kernel_total: Option<u64>,
}

impl EnrolledQueues {
    pub fn new(file: OwnedFd, tuple: Tuple) -> Result<Self> {
        // Only shared memory has seals, and asking any other file could block.
        rustix::fs::fcntl_get_seals(&file)?;
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        let capacity = fitting_capacity(Protocol::Tcp, len / 2);
        if Queues::memory_bytes(Protocol::Tcp, capacity) != len {
            return Err(Errno::PROTO);
        }
        Ok(Self {
            file,
            capacity,
            tuple,
            kernel_total: None,
        })
    }

    /// Asks the kernel what the flow's socket has been given. Call it as soon as the process is dead:
    /// what another holder writes before that cannot be told from what the process wrote round the ring.
    pub fn count_kernel_bytes(&mut self) {
        let [local, peer] = self.tuple.ends();
        self.kernel_total = sock_diag::total_written(local, peer);
    }

    /// Appends nothing if they cannot be mapped, and the partner gets a reset.
    pub fn write_last_words(&self, tag: Tag, outbox: &mut VecDeque<u8>) {
        let file = Registry::lock().duplicate(self.file.as_fd());
        if let Ok(queues) =
            file.and_then(|file| Queues::shared(&file, Protocol::Tcp, self.capacity))
        {
            write_last_words(&queues, tag, self.kernel_total, outbox);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mapping::create_sealed;

    fn enrol(len: usize) -> Result<EnrolledQueues> {
        let file = create_sealed("queues", len).unwrap();
        EnrolledQueues::new(
            file.with(|fd| rustix::io::dup(fd)).unwrap(),
            Tuple::default(),
        )
    }

    #[test]
    fn only_memory_of_a_size_that_queues_have_is_taken() {
        let len = |capacity| Queues::memory_bytes(Protocol::Tcp, capacity);
        for capacity in (12..=18).map(|bits| 1 << bits) {
            assert_eq!(enrol(len(capacity)).map(|it| it.capacity), Ok(capacity));
        }
        for wrong in [0, len(2048), len(4096) + 1, len(12_288), len(1 << 30)] {
            assert_eq!(enrol(wrong).err(), Some(Errno::PROTO));
        }
        let (pipe, _) = std::io::pipe().unwrap();
        assert!(EnrolledQueues::new(pipe.into(), Tuple::default()).is_err());
    }

    #[test]
    fn memory_that_could_shrink_is_never_mapped() {
        let file = rustix::fs::memfd_create("queues", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, Queues::memory_bytes(Protocol::Tcp, 4096) as u64).unwrap();
        let mut outbox = VecDeque::new();
        (EnrolledQueues::new(file, Tuple::default()).unwrap()).write_last_words(2, &mut outbox);
        assert!(outbox.is_empty());
    }
}
