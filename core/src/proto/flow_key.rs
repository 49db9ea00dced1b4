//! What names a flow.

use std::iter;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use super::Protocol;

/// A 5-tuple or a 3-tuple, seen from our end: a received frame's destination is `local`.
///
/// A wildcard address stands for its own family only, so a dual-stack socket has two keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    protocol: Protocol,
    local: SocketAddr,
    remote: Option<SocketAddr>,
}

impl FlowKey {
    #[inline]
    pub fn connected(protocol: Protocol, local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            remote: Some(canonical(remote)),
            ..Self::bound(protocol, local)
        }
    }

    #[inline]
    pub fn bound(protocol: Protocol, local: SocketAddr) -> Self {
        Self {
            protocol,
            local: canonical(local),
            remote: None,
        }
    }

    #[inline]
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline]
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    #[inline]
    pub fn remote(&self) -> Option<SocketAddr> {
        self.remote
    }

    #[inline]
    pub fn is_multicast(&self) -> bool {
        self.local.ip().is_multicast()
    }

    /// This key, then the ever wider keys that also match its frames: the 3-tuple, and the
    /// wildcard address. A group's frames are only for keys that name the group.
    #[inline]
    pub fn widening(&self) -> impl Iterator<Item = Self> + use<> {
        iter::successors(Some(*self), Self::wider)
    }

    /// Whether this key is among `frame.widening()`.
    #[inline]
    pub fn covers(&self, frame: &Self) -> bool {
        if self.remote.is_some() {
            return self == frame;
        }
        self.protocol == frame.protocol
            && (self.local == frame.local || Some(self.local) == frame.wildcard())
    }

    #[inline]
    fn wider(&self) -> Option<Self> {
        let local = match self.remote {
            Some(_) => self.local,
            None => self.wildcard()?,
        };
        Some(Self::bound(self.protocol, local))
    }

    #[inline]
    fn wildcard(&self) -> Option<SocketAddr> {
        let any: IpAddr = match self.local.ip() {
            ip if ip.is_unspecified() || ip.is_multicast() => return None,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        Some(SocketAddr::new(any, self.local.port()))
    }
}

/// The address as the wire has it: mapped addresses are IPv4, and a flow label names no flow.
#[inline]
fn canonical(address: SocketAddr) -> SocketAddr {
    let SocketAddr::V6(v6) = address else {
        return address;
    };
    match v6.ip().to_ipv4_mapped() {
        Some(v4) => (v4, v6.port()).into(),
        None => SocketAddrV6::new(*v6.ip(), v6.port(), 0, v6.scope_id()).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(local: &str) -> FlowKey {
        FlowKey::bound(Protocol::Udp, local.parse().unwrap())
    }

    fn connected(local: &str, remote: &str) -> FlowKey {
        let (local, remote) = (local.parse().unwrap(), remote.parse().unwrap());
        FlowKey::connected(Protocol::Udp, local, remote)
    }

    #[test]
    fn mapped_addresses_are_ipv4() {
        assert_eq!(
            connected("[::ffff:10.0.0.1]:80", "[::ffff:10.0.0.2]:9"),
            connected("10.0.0.1:80", "10.0.0.2:9"),
        );
    }

    #[test]
    fn the_flow_label_is_dropped_and_the_scope_kept() {
        let labelled = SocketAddrV6::new("fe80::1".parse().unwrap(), 80, 77, 2);
        let key = FlowKey::bound(Protocol::Udp, labelled.into());
        assert_eq!(key, bound("[fe80::1%2]:80"));
        assert_ne!(key, bound("[fe80::1%3]:80"));
    }

    #[test]
    fn keys_widen_to_the_wildcard_of_their_family_unless_multicast() {
        for (local, remote, wider) in [
            (
                "10.0.0.1:80",
                "10.0.0.2:9",
                &["10.0.0.1:80", "0.0.0.0:80"][..],
            ),
            ("[::1]:80", "[::2]:9", &["[::1]:80", "[::]:80"]),
            ("239.1.1.1:80", "10.0.0.2:9", &["239.1.1.1:80"]),
        ] {
            let frame = connected(local, remote);
            let expected = iter::once(frame).chain(wider.iter().copied().map(bound));
            assert!(frame.widening().eq(expected), "{frame:?}");
            assert!(frame.widening().all(|key| key.covers(&frame)));
        }
    }
}
