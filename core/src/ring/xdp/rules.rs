//! One process's steering rules, in the hash map that the program reads.

use super::seat::Terms;
use super::uplink::Uplink;
use crate::proto::{ETHERNET_HEADER, FlowKey, Protocol};
use crate::ring::bpf::HashMap;
use crate::ring::bpf::layout::{Key, Target};
use crate::sys::network::Interface;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

pub(super) type RuleMap = HashMap<Key, Target>;

pub struct Rules {
    map: RuleMap,
    vlan: u16,
    for_segments: Target,
    for_datagrams: Target,
}

impl Rules {
    pub(super) fn new(
        map: PrivateFd,
        terms: Terms,
        interface: &Interface,
        uplink: &Uplink,
    ) -> Result<Self> {
        // Segments may have been merged, and a second copy of one does no harm.
        let for_segments = Target {
            has_queues: (terms.queues > 0).into(),
            ..Target::new(terms.slot.into(), interface.mac, terms.longest_frame())
        };
        let longest = terms
            .longest_frame()
            .min(ETHERNET_HEADER + interface.mtu as usize);
        Ok(Self {
            map: RuleMap::adopt(map)?,
            vlan: uplink.vlan,
            for_segments,
            for_datagrams: Target {
                longest_frame: longest as u32,
                port: uplink.active_port(),
                ..for_segments
            },
        })
    }

    /// A bond may have failed over. Rules for its old port spill at their next datagram.
    pub(super) fn follow(&mut self, active_port: u32) {
        self.for_datagrams.port = active_port;
    }

    /// For a process that receives without the queues after all.
    pub(super) fn forgo_queues(&mut self) {
        (self.for_segments.has_queues, self.for_datagrams.has_queues) = (0, 0);
    }

    /// It replaces a rule that a dead process has left.
    pub fn install(&self, key: &FlowKey) -> Result<()> {
        let target = match key.protocol() {
            Protocol::Tcp if key.is_connected() => &self.for_segments,
            Protocol::Udp if !key.is_multicast() => &self.for_datagrams,
            // The program would never take its frames.
            _ => return Err(Errno::INVAL),
        };
        self.map.insert(&Key::new(key, self.vlan), target)
    }

    /// It leaves another process's alone.
    pub fn remove(&self, key: &FlowKey) -> Result<()> {
        let key = Key::new(key, self.vlan);
        match self.is_ours(&key) {
            true => self.map.remove(&key),
            false => Ok(()),
        }
    }

    fn is_ours(&self, key: &Key) -> bool {
        (self.map.get(key)).is_some_and(|target| target.slot == self.for_segments.slot)
    }

    pub fn remove_all(&self) {
        self.remove_where(|key| self.is_ours(key));
    }

    /// Removes other processes' rules for what these keys cover.
    pub fn evict(&self, keys: &[FlowKey]) {
        let wide = Vec::from_iter(keys.iter().map(|key| Key::new(key, self.vlan)));
        let is_covered = |key: &Key| wide.contains(key) || wide.contains(&key.for_any_sender());
        self.remove_where(|key| is_covered(key) && !self.is_ours(key));
    }

    fn remove_where(&self, is_meant: impl Fn(&Key) -> bool) {
        // Other processes' removals start the walk over, so it needs an end.
        const MOST_STEPS: usize = 64 * crate::ring::MAX_RULES;
        let next = |key: &Key| self.map.key_after(Some(key));
        let all = std::iter::successors(self.map.key_after(None), next).take(MOST_STEPS);
        // `successors` has found the next key by the time that it gives one.
        for key in all.filter(is_meant) {
            let _ = self.map.remove(&key);
        }
    }
}
