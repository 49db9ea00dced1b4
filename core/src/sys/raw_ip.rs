//! Handing the kernel a whole IP packet.

use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};

use super::Result;
use super::private_fd::PrivateFd;

pub fn send(packet: &[u8], destination: IpAddr) -> Result<()> {
    let family = if destination.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let open = || {
        rustix::net::socket_with(
            family,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(ipproto::RAW),
        )
    };
    let address = SocketAddr::new(destination, 0);
    PrivateFd::open(open)?
        .with(|fd| rustix::net::sendto(fd, packet, SendFlags::DONTWAIT, &address).map(drop))
}
