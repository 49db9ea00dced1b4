//! Handing the kernel an IP packet that a ring has taken from it.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use rustix::net::{AddressFamily, SocketType, ipproto};

use super::kernel_socket::{KernelSocket, OptionName};
use super::netlink::ip_from;
use super::network::LOOPBACK_INDEX;
use super::private_fd::PrivateFd;
use super::{Errno, Result, message};

/// Raw sockets, which take CAP_NET_RAW to open but not to use.
pub struct Injector {
    interface: u32,
    v4: Result<PrivateFd>,
    v6: Result<PrivateFd>,
}

impl Injector {
    pub fn open(interface: u32) -> Self {
        let open = |family, configure: &dyn Fn(KernelSocket) -> Result<()>| {
            let socket = PrivateFd::socket(family, SocketType::RAW, Some(ipproto::RAW))?;
            socket.with_socket(configure)?;
            Ok(socket)
        };
        Self {
            interface,
            v4: open(AddressFamily::INET, &|socket| {
                // Connection tracking would hold a fragment apart from the rest of its datagram.
                socket.set_option((libc::IPPROTO_IP, libc::IP_NODEFRAG), 1)?;
                socket.set_option((libc::IPPROTO_IP, libc::IP_MULTICAST_IF), [0, 0, interface])
            }),
            v6: open(AddressFamily::INET6, &|socket| {
                socket.set_option((libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_IF), interface)
            }),
        }
    }

    /// The packet must be for one of the host's addresses or groups. Padding may follow it.
    pub fn inject(&self, packet: &[u8]) -> Result<()> {
        let field = |at: usize, len: usize| packet.get(at..at + len).ok_or(Errno::INVAL);
        let number =
            |at| field(at, 2).map(|bytes| usize::from(bytes[0]) << 8 | usize::from(bytes[1]));
        let (len, ttl_at, destination) = match field(0, 1)?[0] >> 4 {
            4 => (number(2)?, 8, field(16, 4)?),
            _ => (40 + number(4)?, 7, field(24, 16)?),
        };
        let destination = ip_from(destination).ok_or(Errno::INVAL)?;
        let mut packet = field(0, len.max(20))?.to_vec();
        let mut origin = None;
        if destination.is_multicast() {
            // It is then looped back and not sent, if the host wants the group from its source.
            packet[ttl_at] = 0;
            // IPv4 asks that of the route's source, and not of the header's.
            let info = [&self.interface.to_ne_bytes(), field(12, 4)?, &[0; 4]].concat();
            origin = destination.is_ipv4().then_some(info);
        }
        let controls = origin
            .as_deref()
            .map(|info| ((libc::IPPROTO_IP, libc::IP_PKTINFO), info));
        self.send(&packet, destination, controls.as_slice())
    }

    fn send(&self, packet: &[u8], to: IpAddr, controls: &[(OptionName, &[u8])]) -> Result<()> {
        let (socket, address): (_, SocketAddr) = match to {
            IpAddr::V4(v4) => (&self.v4, (v4, 0).into()),
            IpAddr::V6(v6) => (&self.v6, SocketAddrV6::new(v6, 0, 0, self.interface).into()),
        };
        let send = |socket| message::send_datagram(socket, packet.into(), address, controls);
        (socket.as_ref().map_err(|&error| error)?.with_socket(send)).map(drop)
    }
}

/// Has packets take the route to one of an interface's own addresses, whatever their headers say. So
/// they go over loopback, and seem to come from that interface.
pub struct LoopbackInjector {
    injector: Injector,
    own_address: IpAddr,
}

impl LoopbackInjector {
    pub fn open(interface: u32, own_address: IpAddr) -> Result<Self> {
        let injector = Injector::open(interface);
        // After a rule has changed its mark or TOS, a packet is routed anew by its header. IPv4 then
        // keeps only to the socket's device, and IPv6 keeps a group to that of the first route.
        if own_address.is_ipv4() {
            let device = (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX);
            let socket = injector.v4.as_ref().map_err(|&error| error)?;
            socket.with_socket(|it| it.set_option(device, LOOPBACK_INDEX))?;
        }
        Ok(Self {
            injector,
            own_address,
        })
    }

    pub fn inject(&self, packet: &[u8]) -> Result<()> {
        // For the first route, this overrules the socket's device.
        let info = [&self.injector.interface.to_ne_bytes()[..], &[0; 8]].concat();
        let control = (self.own_address.is_ipv4() && !self.own_address.is_loopback())
            .then_some(((libc::IPPROTO_IP, libc::IP_PKTINFO), &info[..]));
        (self.injector).send(packet, self.own_address, control.as_slice())
    }
}
