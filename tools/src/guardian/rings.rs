//! The XDP programs and steering rules that the guardian holds for one process.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::vec;

use sockaccel_core::guardian::message::{Answer, Failure};
use sockaccel_core::guardian::{NO_PRIVILEGE, QueueFiles, Tuple};
use sockaccel_core::handover::Refusal;
use sockaccel_core::proto::{FlowKey, Protocol};
use sockaccel_core::ring::nic::Obstacle;
use sockaccel_core::ring::xdp::Attachment;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::{self, Errno, network};

struct Ring {
    attachment: Attachment,
    untaken: vec::IntoIter<QueueFiles>,
}

fn key_of(tuple: Tuple) -> FlowKey {
    let [local, peer] = tuple.ends();
    FlowKey::connected(Protocol::Tcp, local, peer)
}

pub struct Rings<'a> {
    /// By the index of the interface.
    open: HashMap<u64, Ring>,
    allowed: &'a [String],
}

impl<'a> Rings<'a> {
    pub fn new(allowed: &'a [String]) -> Self {
        Self {
            open: HashMap::new(),
            allowed,
        }
    }

    fn get(&mut self, index: u64) -> sys::Result<&mut Ring> {
        self.open.get_mut(&index).ok_or(Errno::PERM)
    }

    /// In another namespace than that of `witness`, the index would mean another interface.
    pub fn open(&mut self, index: u64, witness: OwnedFd) -> Result<Answer, Refusal> {
        let namespace = KernelSocket(witness.as_raw_fd()).namespace();
        let is_here = namespace.is_some() && namespace == network::namespace();
        let interface = (u32::try_from(index).ok())
            .and_then(|index| network::interface(index).ok())
            .filter(|interface| is_here && self.allowed.contains(&interface.name))
            .ok_or(NO_PRIVILEGE)?;
        let (attachment, queues) =
            Attachment::for_another_process(&interface).map_err(Obstacle::refusal)?;
        let answer = Answer {
            value: queues.len() as u32,
            files: Vec::new(),
        };
        let ring = Ring {
            attachment,
            untaken: queues.into_iter(),
        };
        self.open.insert(index, ring);
        Ok(answer)
    }

    pub fn take_queue(&mut self, index: u64) -> sys::Result<Answer> {
        let queue = self.get(index)?.untaken.next().ok_or(Errno::PERM)?;
        Ok(Answer {
            value: queue.buffer_len,
            files: vec![queue.socket, queue.memory],
        })
    }

    pub fn close(&mut self, index: u64) -> sys::Result<()> {
        self.open.remove(&index).map(drop).ok_or(Errno::PERM)
    }

    pub fn install(&mut self, index: u64, tuple: Tuple) -> Result<(), Failure> {
        let installed = self.get(index)?.attachment.rules.install(&key_of(tuple));
        installed.map_err(|_| Reason::RuleRefused.into())
    }

    pub fn remove(&mut self, index: u64, tuple: Tuple) -> sys::Result<()> {
        self.get(index)?.attachment.rules.remove(&key_of(tuple))
    }

    /// The tuple may soon be another process's.
    pub fn remove_everywhere(&mut self, tuple: Tuple) {
        for ring in self.open.values_mut() {
            let _ = ring.attachment.rules.remove(&key_of(tuple));
        }
    }
}
