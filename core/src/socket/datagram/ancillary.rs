//! The source address and control messages of a received datagram, as Linux writes them.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use zerocopy::IntoBytes;

use super::drops::REPORT_DROPS;
use super::options::Options;
use super::source::RxSource;
use crate::proto::{Endpoint, as_ipv6};
use crate::ring::nic::Arrived;
use crate::shm::datagram::Envelope;
use crate::sys::clock;
use crate::sys::message::Description;

#[inline]
pub fn sender(source: Endpoint, options: &Options, queue: &RxSource) -> SocketAddr {
    let source = source.address();
    if !options.is_v6 {
        return source;
    }
    let ip = as_ipv6(source.ip());
    let is_scoped = ip.is_unicast_link_local();
    let scope = if is_scoped { queue.interface } else { 0 };
    SocketAddrV6::new(ip, source.port(), 0, scope).into()
}

pub fn write(
    description: &mut Description<'_>,
    envelope: &Envelope,
    options: &Options,
    queue: &RxSource,
    drops: u32,
) {
    // The option may have been set after the datagram had arrived.
    let time = match envelope.time {
        0 if options.timestamps.are_wanted() => clock::since_epoch(),
        time => time,
    };
    let hardware_time = envelope.hardware_time;
    (options.timestamps).write(
        description,
        Arrived {
            time,
            hardware_time,
        },
    );
    if drops != 0 {
        description.add(REPORT_DROPS, drops.as_bytes());
    }
    let (destination, interface) = (envelope.destination.ip(), queue.interface.to_ne_bytes());
    let [ttl, tos] = [envelope.ttl(), envelope.tos()].map(c_int::from);
    if options.v6.reports_destination {
        let mut information = [0; 20];
        information[..16].copy_from_slice(&as_ipv6(destination).octets());
        information[16..].copy_from_slice(&interface);
        description.add((IPPROTO_IPV6, libc::IPV6_PKTINFO), &information);
    }
    let family = options.family_of(destination);
    let IpAddr::V4(destination) = destination else {
        if family.reports_ttl {
            description.add((IPPROTO_IPV6, libc::IPV6_HOPLIMIT), ttl.as_bytes());
        }
        if family.reports_tos {
            description.add((IPPROTO_IPV6, libc::IPV6_TCLASS), tos.as_bytes());
        }
        return;
    };
    if family.reports_destination {
        let reply_from = match destination.is_multicast() {
            true => queue.reply_address,
            false => destination,
        };
        let information = [interface, reply_from.octets(), destination.octets()];
        description.add((IPPROTO_IP, libc::IP_PKTINFO), information.as_bytes());
    }
    if family.reports_ttl {
        description.add((IPPROTO_IP, libc::IP_TTL), ttl.as_bytes());
    }
    if family.reports_tos {
        description.add((IPPROTO_IP, libc::IP_TOS), &[envelope.tos()]);
    }
}
