//! From an interface to its verbs device and port.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, Ipv6Addr};
use std::ptr::NonNull;

use zerocopy::FromZeros;

use super::bindings as c;
use super::context::Context;
use super::library::{Library, explain};
use super::sysfs::{self, Sysfs};
use crate::proto::ipoib::Address;
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::network::{self, Interface, InterfaceKind};

pub struct Port {
    pub context: Context,
    pub number: u8,
    /// The MTU of the physical interface, which may exceed that of a VLAN on it.
    pub mtu: u32,
    /// Its rules also match what arrives on a bond's standby ports, which Linux would drop.
    pub hears_standby_ports: bool,
    /// Its GID table, which covers every namespace, names no device on top of the interface.
    pub is_bare: bool,
}

/// What mlx5 calls a device while the card itself joins all its ports as their bond says.
const LAG_PREFIX: &str = "mlx5_bond";

/// A rule cannot ask that a frame have no tag, or no second one. So it would take from a VLAN on
/// this interface the frames with the same addresses and port.
pub fn check_vlans(interface: &Interface) -> Result<(), Obstacle> {
    if network::carries_vlans(interface.index).map_err(|_| Reason::OutOfResources)? {
        log::info!("verbs: {:?} has VLANs on it", interface.name);
        return Err(Obstacle::OtherVlan);
    }
    Ok(())
}

pub fn find(interface: &Interface) -> Result<Port, Obstacle> {
    use InterfaceKind as Kind;
    let parent;
    let physical = match interface.kind {
        Kind::Ethernet | Kind::Veth | Kind::Ipoib(_) | Kind::Bond(_) => interface,
        Kind::Vlan { parent: index, .. } => {
            parent = network::interface(index).map_err(|_| Obstacle::NoDevice)?;
            if !matches!(parent.kind, Kind::Ethernet | Kind::Veth | Kind::Bond(_)) {
                return Err(Obstacle::Stacked);
            }
            &parent
        }
        Kind::Loopback => return Err(Obstacle::NoDevice),
        Kind::Other => return Err(Obstacle::Stacked),
    };
    let library = Library::get()?;
    let list = DeviceList::new(library).ok_or(Obstacle::NoDevice)?;
    let sysfs = Sysfs::of(physical);
    let lowers = sysfs.as_ref().map(Sysfs::lowers).unwrap_or_default();
    let bond = match physical.kind {
        Kind::Bond(bond) => Some(bond),
        _ => None,
    };

    // Opening a device is slow. Those that sysfs ties to the interface come first, and hardware that
    // is known to be another interface's is left alone.
    let may_serve = |device: &Listed| match &sysfs {
        _ if !sysfs::is_hardware(device.directory) => true,
        Some(sysfs) => (lowers.iter().chain([sysfs])).any(|it| it.has(device.name)),
        None => physical.kind != Kind::Veth,
    };
    let port_in_sysfs = |name| match bond {
        Some(_) => lowers.iter().any(|port| port.has(name)).then_some(1),
        None => sysfs.as_ref()?.port_on(name),
    };
    let mut devices: Vec<_> = (list.devices().filter(may_serve))
        .map(|device| (port_in_sysfs(device.name), device))
        .collect();
    devices.sort_by_key(|(port, _)| port.is_none());

    let mut failure = None;
    for (port_in_sysfs, device) in devices {
        // SAFETY: the list is alive.
        let context = match unsafe { Context::open(library, device.raw) } {
            Ok(context) => context,
            Err(error) => {
                failure = failure.or(Some(explain("open a device")(error)));
                continue;
            }
        };
        let gids = gid_table(&context).unwrap_or_default();
        let is_own = |entry: &c::ibv_gid_entry| is_gid_of(physical, entry);
        let port_by_gid = || gids.iter().find(|it| is_own(it))?.port_num.try_into().ok();
        let number = match physical.kind {
            Kind::Ipoib(link) => port_by_address(&context, link.address.into()),
            _ => port_by_gid().or(port_in_sysfs),
        };
        let Some(number) = number else { continue };
        if bond.is_some() && !joins_every_port(&context, device.name) {
            log::info!(
                "verbs: {} is just one port of {:?}",
                device.name,
                physical.name
            );
            return Err(Obstacle::Stacked);
        }
        let mut on_port = gids.iter().filter(|it| it.port_num == number.into());
        return Ok(Port {
            is_bare: port_by_gid().is_some() && on_port.all(is_own),
            context,
            number,
            mtu: physical.mtu,
            hears_standby_ports: bond.is_some_and(|bond| bond.active_port.is_some()),
        });
    }
    Err(failure.unwrap_or(Obstacle::NoDevice))
}

/// With a device for each port, we would learn of a failover only after it. A frame sent from the
/// standby port meanwhile would teach the switch to send the whole host's traffic there.
///
/// In switchdev mode the device has further ports, which stand for virtual functions.
fn joins_every_port(context: &Context, name: &str) -> bool {
    name.starts_with(LAG_PREFIX)
        && (context.query_device()).is_ok_and(|device| device.orig_attr.phys_port_cnt == 1)
}

struct Listed<'a> {
    raw: *mut c::ibv_device,
    name: &'a str,
    /// Its place in sysfs.
    directory: &'a str,
}

struct DeviceList {
    library: &'static Library,
    first: NonNull<*mut c::ibv_device>,
    len: c_int,
}

impl DeviceList {
    /// `None` if the kernel has no verbs support.
    fn new(library: &'static Library) -> Option<Self> {
        let mut len = 0;
        // SAFETY: `len` is writable.
        let first = NonNull::new(unsafe { (library.ibv_get_device_list)(&mut len) })?;
        Some(Self {
            library,
            first,
            len,
        })
    }

    fn devices(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the library gave the array with this length, and a device's texts end with a NUL.
        unsafe {
            let text = |start| CStr::from_ptr(start).to_str().unwrap_or_default();
            let all = std::slice::from_raw_parts(self.first.as_ptr(), self.len as usize);
            all.iter().map(move |&raw| Listed {
                raw,
                name: text((*raw).name.as_ptr()),
                directory: text((*raw).ibdev_path.as_ptr()),
            })
        }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and devices that were opened outlive it.
        unsafe { (self.library.ibv_free_device_list)(self.first.as_ptr()) }
    }
}

/// An IPoIB interface's address holds its port's GID, which is unique.
fn port_by_address(context: &Context, address: Address) -> Option<u8> {
    (1..=context.query_device().ok()?.orig_attr.phys_port_cnt)
        .find(|&port| context.find_gid(port, &address.gid).is_some())
}

fn gid_table(context: &Context) -> Option<Vec<c::ibv_gid_entry>> {
    let query = context.library._ibv_query_gid_table?;
    let room = (1..=context.query_device().ok()?.orig_attr.phys_port_cnt)
        .filter_map(|port| usize::try_from(context.query_port(port).ok()?.gid_tbl_len).ok())
        .sum();
    let mut table = vec![c::ibv_gid_entry::new_zeroed(); room];
    let entry_size = size_of::<c::ibv_gid_entry>();
    // SAFETY: the table has `room` entries of the size given.
    let filled = unsafe { query(context.as_ptr(), table.as_mut_ptr(), room, 0, entry_size) };
    table.truncate(usize::try_from(filled).ok()?);
    Some(table)
}

/// The table lists interfaces of every network namespace, so an index alone proves nothing. A GID
/// is one of its interface's addresses, or is made from the MAC address.
fn is_gid_of(interface: &Interface, entry: &c::ibv_gid_entry) -> bool {
    // SAFETY: every bit pattern is a valid GID.
    let gid = Ipv6Addr::from(unsafe { entry.gid.raw });
    let [a, b, c, d, e, f] = interface.mac;
    entry.ndev_ifindex == interface.index
        && (gid.octets()[8..] == [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
            || (interface.addresses).contains(&IpAddr::V6(gid).to_canonical()))
}
