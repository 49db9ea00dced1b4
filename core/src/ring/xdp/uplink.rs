//! The device that an interface's frames arrive on, where the XDP program runs.

use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::network::{self, Interface, InterfaceKind};
use crate::sys::{self, Errno};

pub struct Uplink {
    /// A NIC, a veth or a bond. A bond passes the program on to its ports.
    pub device: Interface,
    /// 0 if the interface is that device itself.
    pub vlan: u16,
}

impl Uplink {
    pub fn of(interface: &Interface) -> Result<Self, Obstacle> {
        let (device, vlan) = match interface.kind {
            InterfaceKind::Vlan { id: 0, .. } => return Err(Obstacle::Stacked),
            InterfaceKind::Vlan { parent, id } => (
                network::interface(parent).map_err(|_| Obstacle::LinkDown)?,
                id,
            ),
            _ => (interface.clone(), 0),
        };
        match device.kind {
            InterfaceKind::Ethernet | InterfaceKind::Veth | InterfaceKind::Bond(_) => {
                (interface.is_running.then_some(Self { device, vlan })).ok_or(Obstacle::LinkDown)
            }
            _ => Err(Obstacle::Stacked),
        }
    }

    /// The port of a bond whose frames alone the kernel would take, or 0.
    pub(super) fn active_port(&self) -> u32 {
        match self.device.kind {
            InterfaceKind::Bond(bond) => bond.active_port.unwrap_or(0),
            _ => 0,
        }
    }
}

/// The NICs that receive a device's frames. What a veth strips is up to its peer.
pub(super) fn ports_of(device: &Interface) -> sys::Result<Vec<u32>> {
    match device.kind {
        InterfaceKind::Veth => Ok(Vec::new()),
        InterfaceKind::Bond(_) => network::ports_of(device.index),
        _ => Ok(vec![device.index]),
    }
}

/// The same for an interface, unless that cannot be told just now.
pub fn ports_under(interface: &Interface) -> Option<Vec<u32>> {
    ports_of(&Uplink::of(interface).ok()?.device).ok()
}

pub fn failed(interface: &Interface, step: &'static str) -> impl Fn(Errno) -> Obstacle {
    move |error| {
        log::info!("{}: the XDP ring cannot {step}: {error}", interface.name);
        match error {
            Errno::PERM | Errno::ACCESS => Obstacle::NoPrivilege,
            Errno::NETDOWN => Obstacle::LinkDown,
            Errno::NODEV | Errno::NXIO => Reason::DeviceFailed.into(),
            Errno::NOMEM | Errno::NOBUFS | Errno::MFILE | Errno::NFILE | Errno::AGAIN => {
                Reason::OutOfResources.into()
            }
            _ => Reason::InterfaceUnsuitable.into(),
        }
    }
}
