//! The addresses and ports that a rule names.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use crate::config::error::{expected, quoted};

const ALL_PORTS: RangeInclusive<u16> = 0..=u16::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    hosts: Hosts,
    ports: RangeInclusive<u16>,
}

/// An IPv4-mapped address is held as the IPv4 one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hosts {
    Any,
    One(IpAddr),
    Network { base: IpAddr, host_bits: u32 },
}

impl Endpoint {
    pub const ANY: Self = Self {
        hosts: Hosts::Any,
        ports: ALL_PORTS,
    };

    /// Parses the `ADDRESS:PORT` that `text` starts with. Also returns what follows a further colon.
    pub fn parse(text: &str) -> Result<(Self, Option<&str>), String> {
        let text = text.trim();
        let after_brackets = match text.find(']') {
            Some(end) if text.starts_with('[') => end,
            _ => 0,
        };
        let colon = text[after_brackets..]
            .find(':')
            .ok_or_else(|| expected("ADDRESS:PORT, such as *:80", text))?;
        let (hosts, rest) = text.split_at(after_brackets + colon);
        let (ports, rest) = split_optional(&rest[1..], ':');
        let endpoint = Self {
            hosts: Hosts::parse(hosts.trim_end())?,
            ports: parse_ports(ports)?,
        };
        Ok((endpoint, rest))
    }

    /// A listener on 0.0.0.0 or `[::]` accepts sockets that have any local address.
    pub fn as_listener(&self) -> Self {
        let hosts = match self.hosts {
            Hosts::One(address) if address.is_unspecified() => Hosts::Any,
            hosts => hosts,
        };
        Self {
            hosts,
            ports: self.ports.clone(),
        }
    }

    pub fn contains(&self, address: SocketAddr) -> bool {
        self.ports.contains(&address.port()) && self.hosts.contains(address.ip().to_canonical())
    }
}

impl Hosts {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Any);
        }
        let (address, prefix) = split_optional(text, '/');
        let address = match address.strip_prefix('[').and_then(|a| a.strip_suffix(']')) {
            Some(inner) => inner.parse().map(IpAddr::V6),
            None => address.parse().map(IpAddr::V4),
        }
        .map_err(|_| expected("*, an IPv4 address or an IPv6 address in brackets", text))?;
        let Some(prefix) = prefix else {
            return Ok(Self::One(address.to_canonical()));
        };

        let width: u32 = if address.is_ipv4() { 32 } else { 128 };
        let host_bits = (prefix.parse().ok())
            .and_then(|length| width.checked_sub(length))
            .ok_or_else(|| expected(&format!("a prefix length from 0 to {width}"), prefix))?;
        // A wider network than the mapped addresses is a true IPv6 one.
        let base = match host_bits {
            0..=32 => address.to_canonical(),
            _ => address,
        };
        Ok(Self::Network { base, host_bits })
    }

    fn contains(self, address: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::One(host) => host == address,
            Self::Network { base, host_bits } => {
                let difference = match (base, address) {
                    (IpAddr::V4(a), IpAddr::V4(b)) => u128::from(a.to_bits() ^ b.to_bits()),
                    (IpAddr::V6(a), IpAddr::V6(b)) => a.to_bits() ^ b.to_bits(),
                    _ => return false,
                };
                difference.unbounded_shr(host_bits) == 0
            }
        }
    }
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    if text == "*" {
        return Ok(ALL_PORTS);
    }
    let (first, last) = split_optional(text, '-');
    match (first.parse(), last.unwrap_or(first).parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        (Ok(_), Ok(_)) => Err(format!("the port range {} runs backwards", quoted(text))),
        _ => Err(expected("*, a port from 0 to 65535 or a range", text)),
    }
}

/// What comes before the first `separator` and, if there is one, after it; both trimmed.
fn split_optional(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((before, after)) => (before.trim(), Some(after.trim())),
        None => (text.trim(), None),
    }
}
