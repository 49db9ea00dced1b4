//! From an interface to its verbs device and port.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, Ipv6Addr};
use std::ptr::NonNull;

use zerocopy::FromZeros;

use super::bindings as c;
use super::context::Context;
use super::library::{Library, explain};
use crate::proto::ipoib::Address;
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::network::{self, Interface, InterfaceKind};
use crate::sys::proc;

pub struct Port {
    pub context: Context,
    pub number: u8,
    /// The MTU of the physical interface, which may exceed that of a VLAN on it.
    pub mtu: u32,
}

pub fn find(interface: &Interface) -> Result<Port, Obstacle> {
    let parent;
    let physical = match interface.kind {
        InterfaceKind::Ethernet | InterfaceKind::Veth | InterfaceKind::Ipoib(_) => interface,
        InterfaceKind::Vlan { parent: index, .. } => {
            parent = network::interface(index).map_err(|_| Obstacle::NoDevice)?;
            if !matches!(parent.kind, InterfaceKind::Ethernet | InterfaceKind::Veth) {
                return Err(Reason::InterfaceUnsuitable.into());
            }
            &parent
        }
        InterfaceKind::Bond(_) => return Err(Obstacle::Stacked),
        InterfaceKind::Loopback | InterfaceKind::Other => return Err(Obstacle::NoDevice),
    };
    let library = Library::get()?;
    let list = DeviceList::new(library).ok_or(Obstacle::NoDevice)?;
    let sysfs = Sysfs::of(physical);

    // Opening a device is slow, so those that sysfs ties to the interface come first.
    let mut devices: Vec<_> = (list.devices().iter())
        // SAFETY: the list is alive, and a device's name ends with a NUL.
        .map(|&device| (device, unsafe { CStr::from_ptr((*device).name.as_ptr()) }))
        .map(|(device, name)| (device, sysfs.as_ref().and_then(|sysfs| sysfs.port_on(name))))
        .collect();
    devices.sort_by_key(|(_, port)| port.is_none());

    let mut failure = None;
    for (device, port_in_sysfs) in devices {
        // SAFETY: the list is alive.
        match unsafe { Context::open(library, device) } {
            Ok(context) => {
                let number = match physical.kind {
                    InterfaceKind::Ipoib(link) => port_by_address(&context, link.address.into()),
                    _ => port_by_gid(&context, physical).or(port_in_sysfs),
                };
                if let Some(number) = number {
                    return Ok(Port {
                        context,
                        number,
                        mtu: physical.mtu,
                    });
                }
            }
            Err(error) => failure = failure.or(Some(explain("open a device")(error))),
        }
    }
    Err(failure.unwrap_or(Obstacle::NoDevice))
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

    fn devices(&self) -> &[*mut c::ibv_device] {
        // SAFETY: the library gave the array with this length.
        unsafe { std::slice::from_raw_parts(self.first.as_ptr(), self.len as usize) }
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

fn port_by_gid(context: &Context, interface: &Interface) -> Option<u8> {
    let query = context.library._ibv_query_gid_table?;
    let room = (1..=context.query_device().ok()?.orig_attr.phys_port_cnt)
        .filter_map(|port| usize::try_from(context.query_port(port).ok()?.gid_tbl_len).ok())
        .sum();
    let mut table = vec![c::ibv_gid_entry::new_zeroed(); room];
    let entry_size = size_of::<c::ibv_gid_entry>();
    // SAFETY: the table has `room` entries of the size given.
    let filled = unsafe { query(context.as_ptr(), table.as_mut_ptr(), room, 0, entry_size) };
    table.truncate(usize::try_from(filled).ok()?);

    let entry = table.iter().find(|entry| {
        // SAFETY: every bit pattern is a valid GID.
        let gid = Ipv6Addr::from(unsafe { entry.gid.raw });
        entry.ndev_ifindex == interface.index && is_gid_of(interface, gid)
    })?;
    entry.port_num.try_into().ok()
}

/// The table lists interfaces of every network namespace, so an index alone proves nothing. A GID
/// is one of its interface's addresses, or is made from the MAC address.
fn is_gid_of(interface: &Interface, gid: Ipv6Addr) -> bool {
    let [a, b, c, d, e, f] = interface.mac;
    gid.octets()[8..] == [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
        || (interface.addresses).contains(&IpAddr::V6(gid).to_canonical())
}

/// The physical interface's directory, which names its device even when RoCE is off.
struct Sysfs(String);

impl Sysfs {
    /// `None` unless the mounted sysfs shows this interface, and not another namespace's.
    fn of(interface: &Interface) -> Option<Self> {
        let own = Self(format!("/sys/class/net/{}", interface.name));
        let mac = interface.mac.map(|byte| format!("{byte:02x}")).join(":");
        (own.number("ifindex")? == interface.index && own.text("address")? == mac).then_some(own)
    }

    fn port_on(&self, device: &CStr) -> Option<u8> {
        let device = device.to_str().ok()?;
        rustix::fs::stat(format!("{}/device/infiniband/{device}", self.0)).ok()?;
        u8::try_from(self.number("dev_port")?).ok()?.checked_add(1)
    }

    fn number(&self, attribute: &str) -> Option<u32> {
        self.text(attribute)?.parse().ok()
    }

    fn text(&self, attribute: &str) -> Option<String> {
        let text = proc::read(&format!("{}/{attribute}", self.0))?;
        Some(text.trim_end().to_owned())
    }
}
