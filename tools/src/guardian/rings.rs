//! The XDP programs and steering rules that the guardian holds for one process.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::vec;

use sockaccel_core::guardian::message::{Answer, Failure};
use sockaccel_core::guardian::{NO_PRIVILEGE, QueueFiles, Tuple};
use sockaccel_core::handover::Refusal;
use sockaccel_core::proto::{FlowKey, Protocol};
use sockaccel_core::ring::nic::Obstacle;
use sockaccel_core::ring::verbs::{ForeignRules, PairName};
use sockaccel_core::ring::xdp::Attachment;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::{self, Errno, network};
use zerocopy::FromBytes;

use super::grant::Grant;

enum Ring {
    Xdp {
        attachment: Attachment,
        untaken: vec::IntoIter<QueueFiles>,
    },
    Verbs(Box<ForeignRules>),
}

impl Ring {
    fn install(&mut self, tuple: Tuple) -> sys::Result<()> {
        match self {
            Self::Xdp { attachment, .. } => attachment.rules.install(&key_of(tuple)),
            Self::Verbs(rules) => rules.install(&key_of(tuple)),
        }
    }

    fn remove(&mut self, tuple: Tuple) -> sys::Result<()> {
        match self {
            Self::Xdp { attachment, .. } => attachment.rules.remove(&key_of(tuple)),
            Self::Verbs(rules) => rules.remove(&key_of(tuple)),
        }
    }
}

fn key_of(tuple: Tuple) -> FlowKey {
    let [local, peer] = tuple.ends();
    FlowKey::connected(Protocol::Tcp, local, peer)
}

#[derive(Default)]
pub struct Rings {
    /// By the index of the interface.
    open: HashMap<u32, Ring>,
}

impl Rings {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    fn get(&mut self, index: u32) -> sys::Result<&mut Ring> {
        self.open.get_mut(&index).ok_or(Errno::PERM)
    }

    pub fn open(&mut self, index: u32, grant: &Grant) -> Result<Answer, Refusal> {
        let interface = network::interface(index)
            .ok()
            .filter(|interface| grant.allows(&interface.name));
        let interface = interface.ok_or(NO_PRIVILEGE)?;
        let (attachment, queues) =
            Attachment::for_another_process(&interface).map_err(Obstacle::refusal)?;
        let link = attachment
            .link
            .try_clone()
            .map_err(|_| Reason::OutOfResources)?;
        let answer = Answer {
            value: queues.len() as u32,
            files: vec![link],
        };
        let ring = Ring::Xdp {
            attachment,
            untaken: queues.into_iter(),
        };
        self.open.insert(index, ring);
        Ok(answer)
    }

    /// Any interface will do: the process has made the queue pair by its own privilege.
    pub fn import(&mut self, index: u32, commands: OwnedFd, name: &[u8]) -> Result<(), Failure> {
        let name = PairName::read_from_bytes(name).map_err(|_| Errno::PROTO)?;
        let rules = ForeignRules::import(commands, name, &network::interface(index)?);
        let rules = rules.map_err(Obstacle::refusal)?;
        self.open.insert(index, Ring::Verbs(Box::new(rules)));
        Ok(())
    }

    pub fn take_queue(&mut self, index: u32) -> sys::Result<Answer> {
        let Ring::Xdp { untaken, .. } = self.get(index)? else {
            return Err(Errno::PERM);
        };
        let queue = untaken.next().ok_or(Errno::PERM)?;
        Ok(Answer {
            value: queue.buffer_len,
            files: vec![queue.socket, queue.memory],
        })
    }

    pub fn close(&mut self, index: u32) -> sys::Result<()> {
        self.open.remove(&index).map(drop).ok_or(Errno::PERM)
    }

    pub fn install(&mut self, index: u32, tuple: Tuple) -> Result<(), Failure> {
        let installed = self.get(index)?.install(tuple);
        installed.map_err(|_| Reason::RuleRefused.into())
    }

    pub fn remove(&mut self, index: u32, tuple: Tuple) -> sys::Result<()> {
        self.get(index)?.remove(tuple)
    }

    /// The tuple may soon be another process's.
    pub fn remove_everywhere(&mut self, tuple: Tuple) {
        for ring in self.open.values_mut() {
            let _ = ring.remove(tuple);
        }
    }
}
