//! What sysfs says of an interface's verbs device. It knows even when RoCE is off.

use rustix::fs::stat;

use crate::sys::network::{self, Interface, InterfaceKind};
use crate::sys::proc;

/// Whether the verbs device with this directory is on a bus, unlike Soft-RoCE.
pub fn is_hardware(directory: &str) -> bool {
    !directory.is_empty() && stat(format!("{directory}/device")).is_ok()
}

/// An interface's directory.
pub struct Sysfs(String);

impl Sysfs {
    /// `None` unless the mounted sysfs shows this interface, and not another namespace's.
    pub fn of(interface: &Interface) -> Option<Self> {
        let own = Self(format!("/sys/class/net/{}", interface.name));
        let address = match &interface.kind {
            InterfaceKind::Ipoib(link) => &link.address[..],
            _ => &interface.mac,
        };
        let address = Vec::from_iter(address.iter().map(|byte| format!("{byte:02x}"))).join(":");
        (own.number("ifindex")? == interface.index && own.text("address")? == address)
            .then_some(own)
    }

    pub fn port_on(&self, device: &str) -> Option<u8> {
        // A switchdev representor, such as pf0vf1, shares the uplink's device but not its wire.
        let is_representor = || (self.text("phys_port_name")).is_some_and(|it| it.contains("pf"));
        if !self.has(device) || is_representor() {
            return None;
        }
        u8::try_from(self.number("dev_port")?).ok()?.checked_add(1)
    }

    pub fn has(&self, device: &str) -> bool {
        stat(format!("{}/device/infiniband/{device}", self.0)).is_ok()
    }

    /// The interfaces right below it, such as a bond's ports or a netvsc's VF.
    pub fn lowers(&self) -> Vec<Self> {
        let all = network::interfaces().unwrap_or_default().into_iter();
        (all.map(|other| format!("{}/lower_{}", self.0, other.name)))
            .filter(|path| stat(path).is_ok())
            .map(Self)
            .collect()
    }

    fn number(&self, attribute: &str) -> Option<u32> {
        self.text(attribute)?.parse().ok()
    }

    fn text(&self, attribute: &str) -> Option<String> {
        let text = proc::read(&format!("{}/{attribute}", self.0))?;
        Some(text.trim_end().to_owned())
    }
}
