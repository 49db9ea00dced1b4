//! The questions about an interface that wait for the kernel's RTNL lock. Any driver's reset holds
//! that for as long as it takes, so they are asked with no ring locked.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::uplink::Uplink;
use crate::ring::bpf;
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::SlowCheck;
use crate::stats::Reason;
use crate::sys::network::{self, Interface, InterfaceKind, RtnlWait};
use crate::sys::private_fd::PrivateFd;

pub struct LinkCheck {
    pub link: PrivateFd,
    /// The index of a bond or a VLAN.
    stacked: Option<u32>,
    active_port: AtomicU32,
}

impl LinkCheck {
    pub fn new(link: PrivateFd, interface: &Interface, uplink: &Uplink) -> Self {
        let is_plain = matches!(
            interface.kind,
            InterfaceKind::Ethernet | InterfaceKind::Veth
        );
        Self {
            link,
            stacked: (!is_plain).then_some(interface.index),
            active_port: uplink.active_port().into(),
        }
    }

    /// As [`Uplink::active_port`] was at the last check.
    pub fn active_port(&self) -> u32 {
        self.active_port.load(Relaxed)
    }
}

impl SlowCheck for LinkCheck {
    fn run(&self) -> Result<(), Obstacle> {
        if let Some(Ok(interface)) = self.stacked.map(network::interface)
            && let Ok(uplink) = Uplink::of(&interface)
        {
            self.active_port.store(uplink.active_port(), Relaxed);
        }
        let _wait = RtnlWait::begin();
        match bpf::device_of(&self.link) {
            Ok(1..) => Ok(()),
            _ => Err(Reason::DeviceFailed.into()),
        }
    }
}
