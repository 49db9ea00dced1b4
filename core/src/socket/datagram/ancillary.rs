//! The source address and control messages of a received datagram, as Linux writes them.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use zerocopy::IntoBytes;

use super::options::Options;
use super::source::RxSource;
use crate::proto::as_ipv6;
use crate::shm::datagram::Envelope;
use crate::sys::clock;
use crate::sys::message::Description;

#[inline]
pub fn sender(envelope: &Envelope, options: &Options, queue: &RxSource) -> SocketAddr {
    let source = envelope.source.address();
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
) {
    write_times(description, envelope, options);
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

fn write_times(description: &mut Description<'_>, envelope: &Envelope, options: &Options) {
    const SECOND: u64 = 1_000_000_000;
    let timespec = |time: u64| [time / SECOND, time % SECOND];
    // The option was set after the datagram had arrived.
    let time = match envelope.time {
        0 if options.wants_time() => clock::since_epoch(),
        time => time,
    };
    let mut add = |name, value: &[u8]| description.add((SOL_SOCKET, name), value);
    if options.reports_nanoseconds {
        add(libc::SCM_TIMESTAMPNS, timespec(time).as_bytes());
    } else if options.reports_microseconds {
        let timeval = [time / SECOND, time % SECOND / 1000];
        add(libc::SCM_TIMESTAMP, timeval.as_bytes());
    }
    let if_asked = |flag: u32, time: u64| match options.timestamping & flag {
        0 => 0,
        _ => time,
    };
    let times = [
        if_asked(libc::SOF_TIMESTAMPING_SOFTWARE, time),
        0,
        if_asked(libc::SOF_TIMESTAMPING_RAW_HARDWARE, envelope.hardware_time),
    ];
    if times != [0; 3] {
        add(libc::SCM_TIMESTAMPING, times.map(timespec).as_bytes());
    }
}
