//! Keeping devices from stripping VLAN tags, which the program would then not see.

use std::collections::BTreeMap;

use super::netdev::Netdev;
use super::uplink::ports_of;
use crate::sys::Result;
use crate::sys::network::Interface;

/// By each port's index: its device if we have changed that, or why it still strips.
#[derive(Default)]
pub struct VisibleTags(BTreeMap<u32, Result<Option<Netdev>>>);

impl VisibleTags {
    /// Says whether none of its ports strips tags now.
    pub fn extend_to(&mut self, device: &Interface) -> bool {
        let mut reveal = |port: u32| {
            let change = || {
                let netdev = Netdev::open(port)?;
                Ok(netdev.strip_tags(false)?.then_some(netdev))
            };
            self.0.entry(port).or_insert_with(change).is_ok()
        };
        ports_of(device).is_ok_and(|ports| ports.into_iter().filter(|&it| !reveal(it)).count() == 0)
    }
}

impl Drop for VisibleTags {
    fn drop(&mut self) {
        for port in self.0.values().flatten().flatten() {
            let _ = port.strip_tags(true);
        }
    }
}
