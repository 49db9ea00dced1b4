//! Where a datagram is sent, read from the program's message.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET};

use super::options::Options;
use crate::sys::message::Message;

/// An address, and what a send's control messages change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Destination {
    pub address: SocketAddr,
    /// IPv4's wildcard overrides the address that the socket is bound to.
    pub source: Option<IpAddr>,
    pub interface: Option<u32>,
    pub ttl: Option<u8>,
    pub tos: Option<u8>,
}

/// How one message leaves, which has no bearing on its route.
#[derive(Clone, Copy)]
pub struct Departure {
    /// Or 0, for one datagram.
    pub segment_size: u16,
    /// It has an SCM_TXTIME, for a qdisc to hold it until.
    pub is_timed: bool,
}

/// Few destinations differ in their control messages alone.
impl Hash for Destination {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let ip = match self.address.ip() {
            IpAddr::V4(v4) => v4.to_bits().into(),
            IpAddr::V6(v6) => v6.to_bits() as u64 ^ (v6.to_bits() >> 64) as u64,
        };
        state.write_u64(ip.rotate_left(16) ^ u64::from(self.address.port()));
    }
}

impl Destination {
    #[inline]
    pub fn plain(address: SocketAddr) -> Self {
        Self {
            address,
            source: None,
            interface: None,
            ttl: None,
            tos: None,
        }
    }

    /// `Err` has the address, if any, of a message that only the kernel can send.
    #[inline(always)]
    pub fn of(
        message: &Message<'_>,
        options: &Options,
    ) -> Result<(Self, Departure), Option<SocketAddr>> {
        message.has_readable_controls().then_some(()).ok_or(None)?;
        let named = match message.has_address() {
            true => Some(message.address().ok_or(None)?),
            false => None,
        };
        let mut destination = Self::named(named, options).ok_or(None)?;
        let mut departure = Departure {
            segment_size: options.segment_size,
            is_timed: false,
        };
        for control in message.controls() {
            let applied = control.and_then(|(name, data)| match name {
                (IPPROTO_UDP, libc::UDP_SEGMENT) => {
                    departure.segment_size = u16::from_ne_bytes(data.try_into().ok()?);
                    Some(())
                }
                (SOL_SOCKET, libc::SCM_TXTIME) => {
                    departure.is_timed = true;
                    (options.takes_send_times && data.len() == size_of::<u64>()).then_some(())
                }
                _ => destination.apply(name, data, options),
            });
            applied.ok_or(Some(destination.address))?;
        }
        Ok((destination, departure))
    }

    /// That of a send with no control messages, and with or without an address.
    #[inline(always)]
    pub fn named(address: Option<SocketAddr>, options: &Options) -> Option<Self> {
        let address = match address {
            Some(named) if options.is_v6 || named.is_ipv4() => canonical(named),
            Some(_) => return None,
            None => options.peer?,
        };
        (address.port() != 0 && options.speaks(address.ip())).then(|| Self {
            tos: options.family_of(address.ip()).later_tos,
            ..Self::plain(address)
        })
    }

    fn apply(&mut self, (level, name): (i32, i32), data: &[u8], options: &Options) -> Option<()> {
        let byte = || u8::try_from(i32::from_ne_bytes(data.try_into().ok()?)).ok();
        let (source, interface): (IpAddr, &[u8; 4]) = match (self.address.is_ipv4(), level, name) {
            (true, IPPROTO_IP, libc::IP_TTL) | (false, IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                self.ttl = Some(byte().filter(|&ttl| ttl > 0)?);
                return Some(());
            }
            (true, IPPROTO_IP, libc::IP_TOS) | (false, IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                self.tos = match (level, data) {
                    (IPPROTO_IP, &[tos]) => Some(tos),
                    _ => Some(byte()?),
                };
                return Some(());
            }
            (true, IPPROTO_IP, libc::IP_PKTINFO) if data.len() == 12 => {
                ((*data[4..].first_chunk::<4>()?).into(), data.first_chunk()?)
            }
            (false, IPPROTO_IPV6, libc::IPV6_PKTINFO) if data.len() == 20 => {
                ((*data.first_chunk::<16>()?).into(), data.last_chunk()?)
            }
            // A dual-stack server answers with the mapped address that it was given.
            (true, IPPROTO_IPV6, libc::IPV6_PKTINFO) if options.is_v6 => {
                let (source, interface) = data.split_first_chunk::<16>()?;
                let source = Ipv6Addr::from(*source).to_ipv4_mapped()?;
                let interface = u32::from_ne_bytes(interface.try_into().ok()?);
                self.source = Some(source.into());
                self.interface = Some(interface).filter(|&it| it != 0).or(self.interface);
                return Some(());
            }
            // Linux passes over the other family's.
            (true, IPPROTO_IPV6, _) | (false, IPPROTO_IP, _) => return Some(()),
            _ => return None,
        };
        self.source = Some(source).filter(|source| source.is_ipv4() || !source.is_unspecified());
        self.interface = Some(u32::from_ne_bytes(*interface)).filter(|&index| index != 0);
        Some(())
    }
}

/// The address as rings and routes have it.
#[inline]
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(v4) => (v4, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}
