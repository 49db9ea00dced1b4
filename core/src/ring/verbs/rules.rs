//! Steering rules in the NIC.

use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};

use rustc_hash::FxHashMap;
use zerocopy::FromZeros;

use super::bindings as c;
use super::context::Context;
use super::library::{Owned, is_unsupported};
use super::queue_pair::{PairKind, QueuePair};
use crate::proto::{FlowKey, Protocol, VLAN_ID_MASK, group_mac};
use crate::ring::FlowTag;
use crate::sys::network::{Interface, InterfaceKind};
use crate::sys::{Errno, Result};

/// The lower number wins.
const FIVE_TUPLE_PRIORITY: u16 = 0;
const THREE_TUPLE_PRIORITY: u16 = 1;

/// Whether the device takes rules with flow tags. Only trying tells.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tags {
    Untried,
    Taken,
    Refused,
}

/// A rule as the library reads it: one block, with no gaps.
#[repr(C)]
struct Rule<Link, Ip> {
    header: c::ibv_flow_attr,
    /// Ethernet's specification. InfiniBand has none.
    link: Link,
    ip: Ip,
    ports: c::ibv_flow_spec_tcp_udp,
    tag: c::ibv_flow_spec_action_tag,
}

/// An empty specification, which matches everything.
macro_rules! specification {
    ($type:ident, $kind:ident) => {
        c::$type {
            type_: c::$kind,
            size: size_of::<c::$type>() as u16,
            ..FromZeros::new_zeroed()
        }
    };
}

pub struct Rules {
    installed: FxHashMap<FlowKey, Owned<c::ibv_flow>>,
    port: u8,
    /// None on InfiniBand.
    mac: Option<[u8; 6]>,
    vlan: Option<u16>,
    tags: Tags,
}

impl Rules {
    pub fn new(interface: &Interface, port: u8, has_tags: bool) -> Self {
        Self {
            installed: FxHashMap::default(),
            port,
            mac: (!matches!(interface.kind, InterfaceKind::Ipoib(_))).then_some(interface.mac),
            vlan: match interface.kind {
                InterfaceKind::Vlan { id, .. } => Some(id),
                _ => None,
            },
            tags: if has_tags {
                Tags::Untried
            } else {
                Tags::Refused
            },
        }
    }

    pub fn install(&mut self, pair: &QueuePair, key: &FlowKey, tag: FlowTag) -> Result<()> {
        // It would take the handshakes of a listener, which are the kernel's.
        if key.protocol() == Protocol::Tcp && !key.is_connected() {
            return Err(Errno::INVAL);
        }
        let destination = key.local().ip();
        // mlx5 knows only IPv4 groups here. It narrows any other rule to the interface's QPN, which a
        // group's packets do not carry, so the rule would be taken and never match.
        if matches!(pair.transport, PairKind::InPlaceOf { .. })
            && destination.is_ipv6()
            && destination.is_multicast()
        {
            return Err(Errno::OPNOTSUPP);
        }
        // Equal rules of several processes are merged only if their tags are equal too. And the
        // kernel's driver would take a tag for the packet's mark.
        if destination.is_multicast() {
            // SAFETY: the pair is the context's, and outlives the rules.
            return unsafe { self.install_untagged(&pair.context, pair.as_ptr(), key) };
        }
        let mut tag = (self.tags != Tags::Refused).then_some(tag);
        // SAFETY: the pair is the context's.
        let create = |tag| unsafe { self.create(&pair.context, pair.as_ptr(), key, tag) };
        let mut flow = create(tag);
        if self.tags == Tags::Untried && flow.as_ref().is_err_and(|&error| is_unsupported(error)) {
            tag = None;
            flow = create(tag);
        }
        self.installed.insert(*key, flow?);
        self.tags = tag.map_or(Tags::Refused, |_| Tags::Taken);
        Ok(())
    }

    /// # Safety
    /// `pair` must be the context's, which must outlive these rules.
    pub unsafe fn install_untagged(
        &mut self,
        context: &Context,
        pair: *mut c::ibv_qp,
        key: &FlowKey,
    ) -> Result<()> {
        // SAFETY: the caller vouches for `pair`.
        let flow = unsafe { self.create(context, pair, key, None) }?;
        self.installed.insert(*key, flow);
        Ok(())
    }

    pub fn has(&self, key: &FlowKey) -> bool {
        self.installed.contains_key(key)
    }

    /// Whether its table would be empty without it, as far as we know. mlx5 has one for each
    /// priority, and another for its rules that only copy.
    pub fn is_last_in_table(&self, key: &FlowKey) -> bool {
        let table = |key: &FlowKey| (!key.is_multicast()).then_some(key.is_connected());
        self.has(key) && !(self.installed.keys()).any(|it| it != key && table(it) == table(key))
    }

    pub fn remove(&mut self, key: &FlowKey) -> Result<()> {
        (self.installed.remove(key)).map_or(Ok(()), Owned::destroy)
    }

    pub fn clear(&mut self) {
        self.installed.clear();
    }

    /// # Safety
    /// `pair` must be the context's.
    unsafe fn create(
        &self,
        context: &Context,
        pair: *mut c::ibv_qp,
        key: &FlowKey,
        tag: Option<FlowTag>,
    ) -> Result<Owned<c::ibv_flow>> {
        // SAFETY: the caller vouches for `pair`, and `with_rule` passes a whole `Rule`.
        let create = |rule| unsafe { context.create_flow(pair, rule) };
        match self.mac {
            Some(mac) => self.with_rule(self.ethernet(mac, key.local().ip()), key, tag, create),
            None => self.with_rule((), key, tag, create),
        }
    }

    fn with_rule<Link, T>(
        &self,
        link: Link,
        key: &FlowKey,
        tag: Option<FlowTag>,
        create: impl FnOnce(*mut c::ibv_flow_attr) -> T,
    ) -> T {
        let source = key.remote().as_ref().map(SocketAddr::ip);
        match key.local().ip() {
            IpAddr::V4(destination) => {
                let mut ip = specification!(ibv_flow_spec_ipv4, IBV_FLOW_SPEC_IPV4);
                (ip.val.dst_ip, ip.mask.dst_ip) = (destination.to_bits().to_be(), !0);
                if let Some(IpAddr::V4(source)) = source {
                    (ip.val.src_ip, ip.mask.src_ip) = (source.to_bits().to_be(), !0);
                }
                let mut rule = self.around(link, ip, key, tag);
                create((&raw mut rule).cast())
            }
            IpAddr::V6(destination) => {
                let mut ip = specification!(ibv_flow_spec_ipv6, IBV_FLOW_SPEC_IPV6);
                (ip.val.dst_ip, ip.mask.dst_ip) = (destination.octets(), [!0; 16]);
                if let Some(IpAddr::V6(source)) = source {
                    (ip.val.src_ip, ip.mask.src_ip) = (source.octets(), [!0; 16]);
                }
                let mut rule = self.around(link, ip, key, tag);
                create((&raw mut rule).cast())
            }
        }
    }

    /// Completes a rule around its IP specification.
    fn around<Link, Ip>(
        &self,
        link: Link,
        ip: Ip,
        key: &FlowKey,
        tag: Option<FlowTag>,
    ) -> Rule<Link, Ip> {
        let mut ports = match key.protocol() {
            Protocol::Tcp => specification!(ibv_flow_spec_tcp_udp, IBV_FLOW_SPEC_TCP),
            Protocol::Udp => specification!(ibv_flow_spec_tcp_udp, IBV_FLOW_SPEC_UDP),
        };
        (ports.val.dst_port, ports.mask.dst_port) = (key.local().port().to_be(), !0);
        if let Some(remote) = key.remote() {
            (ports.val.src_port, ports.mask.src_port) = (remote.port().to_be(), !0);
        }
        let size = match tag {
            Some(_) => size_of::<Rule<Link, Ip>>(),
            None => offset_of!(Rule<Link, Ip>, tag),
        };
        let num_of_specs = 2 + u8::from(size_of::<Link>() > 0) + u8::from(tag.is_some());
        Rule {
            header: c::ibv_flow_attr {
                type_: c::IBV_FLOW_ATTR_NORMAL,
                size: size as u16,
                priority: match key.remote() {
                    Some(_) => FIVE_TUPLE_PRIORITY,
                    None => THREE_TUPLE_PRIORITY,
                },
                flags: match key.is_multicast() {
                    true => c::IBV_FLOW_ATTR_FLAGS_DONT_TRAP,
                    false => 0,
                },
                num_of_specs,
                port: self.port,
                ..FromZeros::new_zeroed()
            },
            link,
            ip,
            ports,
            tag: c::ibv_flow_spec_action_tag {
                tag_id: tag.map_or(0, FlowTag::bits),
                ..specification!(ibv_flow_spec_action_tag, IBV_FLOW_SPEC_ACTION_TAG)
            },
        }
    }

    fn ethernet(&self, own_mac: [u8; 6], destination: IpAddr) -> c::ibv_flow_spec_eth {
        let mut ethernet = specification!(ibv_flow_spec_eth, IBV_FLOW_SPEC_ETH);
        let (value, mask) = (&mut ethernet.val, &mut ethernet.mask);
        let ether_type = match destination {
            IpAddr::V4(_) => libc::ETH_P_IP,
            IpAddr::V6(_) => libc::ETH_P_IPV6,
        };
        (value.ether_type, mask.ether_type) = ((ether_type as u16).to_be(), !0);
        let mac = if destination.is_multicast() {
            group_mac(destination)
        } else {
            own_mac
        };
        (value.dst_mac, mask.dst_mac) = (mac, [!0; 6]);
        if let Some(id) = self.vlan {
            (value.vlan_tag, mask.vlan_tag) = (id.to_be(), VLAN_ID_MASK.to_be());
        }
        ethernet
    }
}
