//! rp_filter, which only IPv4 has. Asking takes no privilege.

use std::net::IpAddr;

use linux_raw_sys::netlink::rtmsg;
use zerocopy::IntoBytes;

use crate::proto::FlowKey;
use crate::sys::netlink::{Netlink, Request};
use crate::sys::plain::Plain;
use crate::sys::{Errno, Result};

const INTERFACE: u16 = 1;
const RP_FILTER: u16 = 3;
const ALL_INTERFACES: i32 = -1;

/// True also if the kernel does not tell.
pub fn is_filtered(interface: u32) -> bool {
    let setting = |index: i32| -> Result<u32> {
        let request = Request::new(libc::RTM_GETNETCONF, &[libc::AF_INET as u8, 0, 0, 0]);
        let mut netlink = Netlink::open(None)?;
        let (_, found) = netlink.get::<[u8; 4]>(&request.with(INTERFACE, index.as_bytes()))?;
        found.value(RP_FILTER).ok_or(Errno::PROTO)
    };
    ([ALL_INTERFACES, interface.cast_signed()].into_iter()).any(|index| setting(index) != Ok(0))
}

/// Whether it would let in all of a flow's packets. That cannot be said of any sender's.
pub fn accepts(interface: u32, flow: &FlowKey) -> bool {
    let local = flow.local().ip();
    local.is_ipv6()
        || flow
            .remote()
            .is_some_and(|sender| has_input_route(interface, sender.ip(), local))
}

fn has_input_route(interface: u32, source: IpAddr, destination: IpAddr) -> bool {
    let wanted = rtmsg {
        rtm_family: libc::AF_INET as u8,
        rtm_dst_len: 32,
        rtm_src_len: 32,
        ..rtmsg::zeroed()
    };
    let request = Request::new(libc::RTM_GETROUTE, &wanted)
        .with_ip(libc::RTA_SRC, source)
        .with_ip(libc::RTA_DST, destination)
        .with(libc::RTA_IIF, interface.as_bytes());
    Netlink::open(None).is_ok_and(|mut netlink| netlink.get::<rtmsg>(&request).is_ok())
}
