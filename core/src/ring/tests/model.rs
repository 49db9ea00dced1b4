//! Who is owed a frame, found by looking at every sink, with none of `FlowKey`'s logic.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use proptest::prelude::*;
use proptest::sample::select;

use crate::proto::{FlowKey, Protocol};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    /// IPv4, as an IPv6 socket spells it.
    Mapped,
    V6,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Host {
    Any,
    Unicast(u8),
    Group,
}

/// A sink's key or a frame's, out of so few that they often meet.
#[derive(Clone, Copy, Debug)]
pub struct Tuple {
    protocol: Protocol,
    family: Family,
    host: Host,
    port: u16,
    remote_port: Option<u16>,
}

impl Tuple {
    pub fn key(&self) -> FlowKey {
        let local = SocketAddr::new(self.address(self.host), self.port);
        match self.remote_port {
            Some(port) => {
                let remote = SocketAddr::new(self.address(Host::Unicast(9)), port);
                FlowKey::connected(self.protocol, local, remote)
            }
            None => FlowKey::bound(self.protocol, local),
        }
    }

    pub fn matching_frame(mut self) -> Self {
        if self.host == Host::Any {
            self.host = Host::Unicast(1);
        }
        self.remote_port.get_or_insert(1);
        self
    }

    fn address(&self, host: Host) -> IpAddr {
        let (v4, v6) = match host {
            Host::Any => (0, 0),
            Host::Unicast(n) => (10 << 24 | u32::from(n), 0xfd << 120 | u128::from(n)),
            Host::Group => (239 << 24 | 1, 0xff05 << 112 | 1),
        };
        match self.family {
            Family::V4 => Ipv4Addr::from_bits(v4).into(),
            Family::Mapped => Ipv4Addr::from_bits(v4).to_ipv6_mapped().into(),
            Family::V6 => Ipv6Addr::from_bits(v6).into(),
        }
    }

    /// How closely a sink with this key matches `frame`, if it does.
    fn closeness(&self, frame: &Self) -> Option<u8> {
        let is_v6 = |tuple: &Self| tuple.family == Family::V6;
        if self.protocol != frame.protocol || self.port != frame.port || is_v6(self) != is_v6(frame)
        {
            return None;
        }
        match (self.host, self.remote_port) {
            (Host::Any, _) if frame.host != Host::Group => Some(1),
            (host, None) if host == frame.host => Some(2),
            (host, remote) if host == frame.host && remote == frame.remote_port => Some(3),
            _ => None,
        }
    }

    /// Which of `sinks`, oldest first, get a frame with this key.
    pub fn receivers(&self, sinks: &[Self]) -> Vec<usize> {
        let matching = (0..sinks.len()).filter(|&sink| sinks[sink].closeness(self).is_some());
        if self.host == Host::Group {
            return matching.collect();
        }
        Vec::from_iter(matching.max_by_key(|&sink| (sinks[sink].closeness(self), sink)))
    }
}

fn tuple(hosts: &'static [Host], remote_ports: &'static [Option<u16>]) -> BoxedStrategy<Tuple> {
    let parts = (
        prop_oneof![7 => Just(Protocol::Udp), 1 => Just(Protocol::Tcp)],
        select(&[Family::V4, Family::Mapped, Family::V6]),
        select(hosts),
        prop_oneof![7 => Just(80), 1 => Just(81)],
        select(remote_ports),
    );
    let tuples = parts.prop_map(|(protocol, family, host, port, remote_port)| Tuple {
        protocol,
        family,
        host,
        port,
        // Connecting a socket gives it an address.
        remote_port: remote_port.filter(|_| host != Host::Any),
    });
    tuples.boxed()
}

pub fn sink_tuple() -> BoxedStrategy<Tuple> {
    let hosts = &[Host::Any, Host::Unicast(1), Host::Unicast(2), Host::Group];
    tuple(hosts, &[None, Some(1), Some(2)])
}

pub fn frame_tuple() -> BoxedStrategy<Tuple> {
    let hosts = &[Host::Unicast(1), Host::Unicast(2), Host::Group];
    tuple(hosts, &[Some(1), Some(2), Some(3)])
}
