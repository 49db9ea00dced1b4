//! A flow's queues as the guardian holds them. It maps them only after the process's death.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use super::last_words::write_last_words;
use super::message::Tag;
use crate::proto::Protocol;
use crate::ring::channel::fitting_capacity;
use crate::shm::queues::Queues;
use crate::sys::private_fd::Registry;
use crate::sys::{Errno, Result};

pub struct EnrolledQueues {
    file: OwnedFd,
    capacity: usize,
}

impl EnrolledQueues {
    pub fn new(file: OwnedFd) -> Result<Self> {
        // Only shared memory has seals, and asking any other file could block.
        rustix::fs::fcntl_get_seals(&file)?;
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        let capacity = fitting_capacity(Protocol::Tcp, len / 2);
        if Queues::memory_bytes(Protocol::Tcp, capacity) != len {
            return Err(Errno::PROTO);
        }
        Ok(Self { file, capacity })
    }

    /// Appends nothing if they cannot be mapped, and the partner gets a reset.
    pub fn write_last_words(&self, tag: Tag, outbox: &mut VecDeque<u8>) {
        let file = Registry::lock().duplicate(self.file.as_fd());
        if let Ok(queues) =
            file.and_then(|file| Queues::shared(&file, Protocol::Tcp, self.capacity))
        {
            write_last_words(&queues, tag, outbox);
        }
    }
}
