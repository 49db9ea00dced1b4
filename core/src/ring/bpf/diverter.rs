//! Moving the datagrams of sockets that share their flows with others, such as a group's members.
//!
//! The kernel still decides who gets what, so nobody is robbed and nobody gets a datagram twice.
//! Each socket's own filter then moves its copy to the ring buffer.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::debts::{DEBT_LIFETIME, Debts};
use super::layout::{LONGEST_FRAME, SocketKey, Target};
use super::socket_filter::{self, Step};
use super::{FileArray, HashMap};
use crate::proto::FlowKey;
use crate::ring::MAX_RULES;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, lock};

const MOST_INTERFACES: u32 = 256;

/// A socket has one filter, so all of a process's interfaces share it.
static FILTER: PerProcess<Mutex<Weak<Filter>>> = PerProcess::new();

struct Filter {
    entry: PrivateFd,
    programs: FileArray,
    /// With the filter that repays them.
    debts: OnceLock<(Arc<Debts>, Arc<PrivateFd>)>,
    rules: HashMap<SocketKey, Target>,
    ring_buffers: FileArray,
    slots: Mutex<BTreeSet<u32>>,
}

impl Filter {
    fn shared() -> Result<Arc<Self>> {
        let known = lock(FILTER.get()).upgrade();
        // The program may have needed its descriptors.
        if let Some(filter) = known.filter(|filter| filter.entry.is_open()) {
            return Ok(filter);
        }
        let (rules, programs) = (HashMap::new(MAX_RULES)?, FileArray::of_programs(2)?);
        let ring_buffers = FileArray::of_ring_buffers(MOST_INTERFACES as usize)?;
        let divert = socket_filter::load_with(rules.fd(), &ring_buffers, &programs)?;
        programs.set(Step::Divert as u32, Some(&divert))?;
        let filter = Arc::new(Self {
            entry: socket_filter::load_entry(&programs)?,
            programs,
            debts: OnceLock::new(),
            rules,
            ring_buffers,
            slots: Mutex::default(),
        });
        *lock(FILTER.get()) = Arc::downgrade(&filter);
        Ok(filter)
    }
}

/// One interface's share of the filter. Unlike a steering rule, it takes nothing from any other socket.
pub struct Diverter {
    filter: Arc<Filter>,
    interface: u32,
    target: Target,
}

impl Diverter {
    /// Only the service thread calls it. It waits for an RCU grace period.
    pub fn new(interface: u32, mac: [u8; 6], ring_buffer: &PrivateFd) -> Result<Self> {
        let filter = Filter::shared()?;
        let slot = (0..MOST_INTERFACES).find(|&slot| lock(&filter.slots).insert(slot));
        let target = Target::new(slot.ok_or(Errno::NOMEM)?, mac, LONGEST_FRAME);
        let share = Self {
            filter,
            interface,
            target,
        };
        (share.filter.ring_buffers).set(target.slot, Some(ring_buffer))?;
        Ok(share)
    }

    /// Gives the socket a filter that diverts nothing yet.
    pub fn attach(&self, socket: KernelSocket) -> Result<()> {
        attach(&self.filter.entry, socket)
    }

    /// From then on the filter repays them. Only the service thread calls it.
    pub fn debts(&self) -> Result<Arc<Debts>> {
        if let Some((debts, _)) = self.filter.debts.get() {
            return Ok(Arc::clone(debts));
        }
        let (debts, filter) = Debts::with_filter()?;
        (self.filter.programs).set(Step::RepayDebts as u32, Some(&filter))?;
        let (debts, _) = (self.filter.debts).get_or_init(|| (debts.into(), filter.into()));
        Ok(Arc::clone(debts))
    }

    /// For a socket that has debts at its give-back.
    pub fn late_originals(&self) -> Option<LateOriginals> {
        Some(LateOriginals {
            filter: Arc::clone(&self.filter.debts.get()?.1),
            until: Moment::now() + DEBT_LIFETIME,
        })
    }

    /// Diverts all that the socket gets for `key`'s local address. The wildcard stands for any group.
    pub fn install(&self, socket: u64, key: &FlowKey) -> Result<()> {
        (self.filter.rules).insert(&SocketKey::new(socket, self.interface, key), &self.target)
    }

    pub fn remove(&self, socket: u64, key: &FlowKey) {
        let _ = (self.filter.rules).remove(&SocketKey::new(socket, self.interface, key));
    }
}

pub struct LateOriginals {
    filter: Arc<PrivateFd>,
    /// None is expected after that.
    pub until: Moment,
}

impl LateOriginals {
    /// Gives the socket a filter that drops just those, and goes on doing so if this process ends.
    pub fn attach_filter(&self, socket: KernelSocket) -> Result<()> {
        attach(&self.filter, socket)
    }
}

fn attach(filter: &PrivateFd, socket: KernelSocket) -> Result<()> {
    filter.with(|fd| socket.attach_filter(fd))
}

impl Drop for Diverter {
    fn drop(&mut self) {
        // The ring buffer stays until the slot is used again, or the last interface has gone.
        lock(&self.filter.slots).remove(&self.target.slot);
    }
}
