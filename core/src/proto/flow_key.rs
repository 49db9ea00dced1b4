//! What names a flow.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::{fmt, iter};

use super::Protocol;

/// An IPv4 address is mapped.
#[inline]
pub fn as_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    }
}

/// An address as the wire has it: mapped addresses are IPv4, and a flow label names no flow.
/// It is whole words, which are compared and hashed several times faster than a `SocketAddr`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Endpoint {
    /// The halves of an IPv6 address, with IPv4 mapped.
    high: u64,
    low: u64,
    /// The port, and above it the scope.
    rest: u64,
}

impl Endpoint {
    const MAPPED: u64 = 0xffff << 32;
    /// No address has these bits.
    pub const NONE: Self = Self {
        high: 0,
        low: 0,
        rest: u64::MAX,
    };

    #[inline]
    fn is_ipv4(self) -> bool {
        self.high == 0 && self.low >> 32 == Self::MAPPED >> 32
    }

    #[inline]
    pub fn ip(self) -> IpAddr {
        match self.is_ipv4() {
            true => Ipv4Addr::from_bits(self.low as u32).into(),
            false => Ipv6Addr::from_bits(u128::from(self.high) << 64 | u128::from(self.low)).into(),
        }
    }

    #[inline]
    pub fn address(self) -> SocketAddr {
        match self.ip() {
            IpAddr::V4(v4) => (v4, self.rest as u16).into(),
            IpAddr::V6(v6) => {
                SocketAddrV6::new(v6, self.rest as u16, 0, (self.rest >> 16) as u32).into()
            }
        }
    }

    #[inline]
    fn is_multicast(self) -> bool {
        self.high >> 56 == 0xff || self.high == 0 && self.low >> 28 == (Self::MAPPED >> 28 | 0xe)
    }

    /// The same port on any address of the family.
    #[inline]
    fn on_any_address(self) -> Self {
        Self {
            high: 0,
            low: if self.is_ipv4() { Self::MAPPED } else { 0 },
            rest: self.rest & 0xffff,
        }
    }

    /// The same, unless it is that already or a group's.
    #[inline]
    fn wildcard(self) -> Option<Self> {
        let any = self.on_any_address();
        let is_specific = (self.high, self.low) != (any.high, any.low) && !self.is_multicast();
        is_specific.then_some(any)
    }
}

impl From<SocketAddr> for Endpoint {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        let (ip, scope) = match address {
            SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), 0),
            SocketAddr::V6(v6) if v6.ip().to_ipv4_mapped().is_some() => (*v6.ip(), 0),
            SocketAddr::V6(v6) => (*v6.ip(), v6.scope_id()),
        };
        Self {
            high: (ip.to_bits() >> 64) as u64,
            low: ip.to_bits() as u64,
            rest: u64::from(address.port()) | u64::from(scope) << 16,
        }
    }
}

/// A 5-tuple or a 3-tuple, seen from our end: a received frame's destination is `local`.
///
/// A wildcard address stands for its own family only, so a dual-stack socket has two keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FlowKey {
    local: Endpoint,
    remote: Endpoint,
    protocol: Protocol,
}

impl FlowKey {
    #[inline]
    pub fn new(protocol: Protocol, local: Endpoint, remote: Endpoint) -> Self {
        Self {
            local,
            remote,
            protocol,
        }
    }

    #[inline]
    pub fn connected(protocol: Protocol, local: SocketAddr, remote: SocketAddr) -> Self {
        Self::new(protocol, local.into(), remote.into())
    }

    #[inline]
    pub fn bound(protocol: Protocol, local: SocketAddr) -> Self {
        Self::new(protocol, local.into(), Endpoint::NONE)
    }

    #[inline]
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline]
    pub fn local(&self) -> SocketAddr {
        self.local.address()
    }

    #[inline]
    pub fn remote(&self) -> Option<SocketAddr> {
        self.is_connected().then(|| self.remote.address())
    }

    /// The local end and the remote one.
    #[inline]
    pub fn endpoints(&self) -> [Endpoint; 2] {
        [self.local, self.remote]
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        self.remote.rest != Endpoint::NONE.rest
    }

    #[inline]
    pub fn is_multicast(&self) -> bool {
        self.local.is_multicast()
    }

    /// This key, then the ever wider keys that also match its frames: the 3-tuple, and the
    /// wildcard address. A group's frames are only for keys that name the group.
    #[inline]
    pub fn widening(&self) -> impl Iterator<Item = Self> + use<> {
        iter::successors(Some(*self), Self::wider)
    }

    /// Unlike [`Self::widening`], it gives one for a group too.
    pub fn on_any_address(&self) -> Self {
        Self::new(self.protocol, self.local.on_any_address(), Endpoint::NONE)
    }

    /// Whether this key is among `frame.widening()`.
    #[inline]
    pub fn covers(&self, frame: &Self) -> bool {
        if self.is_connected() {
            return self == frame;
        }
        self.protocol == frame.protocol
            && (self.local == frame.local || Some(self.local) == frame.local.wildcard())
    }

    #[inline]
    fn wider(&self) -> Option<Self> {
        let local = if self.is_connected() {
            self.local
        } else {
            self.local.wildcard()?
        };
        Some(Self::new(self.protocol, local, Endpoint::NONE))
    }
}

impl Hash for FlowKey {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        for Endpoint { high, low, rest } in [self.local, self.remote] {
            // A multiplying hash picks no bucket by a word's top bits, so what varies most is lowest.
            state.write_u64(rest ^ low.rotate_left(16) ^ high.rotate_left(17));
        }
    }
}

impl fmt::Debug for FlowKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.protocol, self.local(), self.remote()).fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(local: &str) -> FlowKey {
        FlowKey::bound(Protocol::Udp, local.parse().unwrap())
    }

    fn connected(local: &str, remote: &str) -> FlowKey {
        let [local, remote] = [local, remote].map(|end| end.parse::<SocketAddr>().unwrap());
        FlowKey::connected(Protocol::Udp, local, remote)
    }

    #[test]
    fn neighbouring_ports_and_hosts_spread_over_a_small_table() {
        use std::hash::BuildHasher;
        let by_port = |n: u32| bound(&format!("10.0.0.1:{}", 7000 + n));
        let by_host = |n: u32| connected("10.0.0.1:80", &format!("10.0.1.{n}:9"));
        for keys in [
            (0..128).map(by_port).collect::<Vec<_>>(),
            (0..128).map(by_host).collect(),
        ] {
            let bucket = |key| rustc_hash::FxBuildHasher.hash_one(key) % 256;
            let buckets: std::collections::BTreeSet<_> = keys.iter().map(bucket).collect();
            assert!(buckets.len() >= 64, "{} buckets", buckets.len());
        }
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
