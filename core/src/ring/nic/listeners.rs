//! Whether anybody on the host has joined a group that we send to. Only the kernel can loop a
//! datagram back.
//!
//! The kernel sends its notice of a join before that call returns. Each send looks at the count of
//! those, so no listener misses a datagram.

use std::net::IpAddr;
use std::sync::{Mutex, OnceLock};

use crate::ring::bpf::counter::Counter;
use crate::stats::Reason;
use crate::sys::netlink::Notices;
use crate::sys::network::{self, Groups};
use crate::sys::{self, Errno, lock, seccomp};

/// The finding that an interface has not joined a group.
#[derive(Clone, Copy)]
pub struct Unheard {
    changes: u64,
}

/// Those of one ring's interface. They are watched from the first question on.
pub struct GroupMembers {
    interface: u32,
    watch: OnceLock<Watch>,
}

impl GroupMembers {
    pub(super) fn on(interface: u32) -> Self {
        let watch = OnceLock::new();
        Self { interface, watch }
    }

    /// Fails if there may be one. The calling thread has to be in the ring's namespace.
    pub fn rule_out(&self, group: IpAddr) -> Result<Unheard, Reason> {
        let open = || Watch::open(!seccomp::is_restricted());
        let watch =
            (self.watch.get()).map_or_else(|| open().map(|new| self.watch.get_or_init(|| new)), Ok);
        match watch.and_then(|watch| watch.unheard(self.interface, group)) {
            Ok(found) => found.ok_or(Reason::SharedPort),
            Err(Errno::INVAL | Errno::OPNOTSUPP) => {
                log::debug!("before Linux 6.15, the multicast loop keeps {group} on the kernel");
                Err(Reason::InterfaceUnsuitable)
            }
            Err(_) => Err(Reason::OutOfResources),
        }
    }

    #[inline]
    pub fn may_have_come_since(&self, finding: Unheard) -> bool {
        self.watch.get().and_then(Watch::changes) != Some(finding.changes)
    }
}

pub(in crate::ring) struct Watch {
    notices: Notices,
    count: Count,
    /// For IPv4 and IPv6, each with the count as it stood before they were listed.
    groups: Mutex<[Option<(u64, Groups)>; 2]>,
}

enum Count {
    ByFilter(Counter),
    /// Without CAP_BPF each look is a system call.
    ByReading(Mutex<u64>),
}

impl Watch {
    pub(in crate::ring) fn open(may_filter: bool) -> sys::Result<Self> {
        let notices = network::group_notices()?;
        let counter = may_filter.then(|| Counter::of_input(notices.socket()));
        Ok(Self {
            count: match counter {
                Some(Ok(counter)) => Count::ByFilter(counter),
                _ => Count::ByReading(Mutex::default()),
            },
            notices,
            groups: Mutex::default(),
        })
    }

    /// Gives `None` if the interface has joined the group.
    pub(in crate::ring) fn unheard(
        &self,
        interface: u32,
        group: IpAddr,
    ) -> sys::Result<Option<Unheard>> {
        let changes = self.changes().ok_or(Errno::BADF)?;
        let known = &mut lock(&self.groups)[usize::from(group.is_ipv6())];
        let (_, groups) = match known {
            Some(listed) if listed.0 == changes => listed,
            _ => known.insert((changes, network::groups(group)?)),
        };
        Ok((!groups.contains(&(interface, group))).then_some(Unheard { changes }))
    }

    /// Gives `None` once the program has needed the descriptor.
    #[inline]
    fn changes(&self) -> Option<u64> {
        let count = match &self.count {
            Count::ByFilter(counter) => counter.get(),
            Count::ByReading(count) => self.read_notices(count),
        };
        self.notices.socket().is_open().then_some(count)
    }

    #[inline(never)]
    fn read_notices(&self, count: &Mutex<u64>) -> u64 {
        let mut count = lock(count);
        *count += self.notices.drain().count() as u64;
        *count
    }
}
