//! Questions for an InfiniBand subnet's administrator, put through the kernel's connection manager.
//!
//! librdmacm would open the device a second time, keep two low descriptors for good and share them
//! with a program that uses it too. The kernel's interface, <rdma/rdma_user_cm.h>, needs none of
//! that. Each question has a file of its own, since one is usable only with the credentials that
//! opened it.

use std::net::IpAddr;

use rustix::fs::{Mode, OFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sys::netlink::family_of;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

const CREATE_ID: u32 = 0;
const BIND_IP: u32 = 2;
const RESOLVE_IP: u32 = 3;
const RESOLVE_ROUTE: u32 = 4;
const QUERY_ROUTE: u32 = 5;
const GET_EVENT: u32 = 12;
const JOIN_MCAST: u32 = 22;

const ADDRESS_RESOLVED: u32 = 0;
const ROUTE_RESOLVED: u32 = 2;
const GROUP_JOINED: u32 = 12;

const IPOIB_PORT_SPACE: u16 = 2;
/// The kernel reports no events for an id whose tag is 0.
const TAG: u64 = 1;
const TIMEOUT_MS: u32 = 1000;

/// An open connection manager, which takes one command at each call.
pub type Manager = Box<dyn FnMut(&[u8]) -> Result<()> + Send>;

pub type OpenManager = fn() -> Result<Manager>;

pub fn open_manager() -> Result<Manager> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let open = || rustix::fs::open("/dev/infiniband/rdma_cm", flags, Mode::empty());
    let file = PrivateFd::open(open)?;
    Ok(Box::new(move |command| {
        file.with(|fd| rustix::io::write(fd, command).map(drop))
    }))
}

/// How packets reach a port or a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SubnetPath {
    pub gid: [u8; 16],
    pub lid: u16,
    /// 0 for a group.
    pub source_lid: u16,
    pub service_level: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    pub rate: u8,
    pub terms: Terms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    /// 1 stands for 256 bytes, and each further step doubles that.
    Port {
        mtu_code: u32,
    },
    Group {
        queue_key: u32,
    },
}

#[derive(Clone, Copy)]
pub enum Membership {
    Full = 0,
    SendOnly = 1,
}

/// `struct ib_user_path_rec`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PathRecord {
    gid: [u8; 16],
    source_gid: [u8; 16],
    lid: [u8; 2],
    source_lid: [u8; 2],
    raw_traffic: u32,
    flow_label: [u8; 4],
    reversible: u32,
    mtu: u32,
    partition: [u8; 2],
    hop_limit: u8,
    traffic_class: u8,
    count: u8,
    service_level: u8,
    selectors: [u8; 2],
    rate: u8,
    lifetime_and_preference: [u8; 3],
}

/// `struct rdma_ucm_query_route_resp`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Routes {
    node: u64,
    records: [PathRecord; 2],
    ends: [u8; 56],
    count: u32,
    port_and_device: [u8; 12],
}

/// `struct rdma_ucm_event_resp`, with the parameters of a join.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Event {
    tag: u64,
    id: u32,
    kind: u32,
    status: u32,
    qpn: u32,
    queue_key: u32,
    gid: [u8; 16],
    flow_label: u32,
    source_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    reserved: u8,
    lid: u16,
    service_level: u8,
    source_path_bits: u8,
    rate: u8,
    rest: [u8; 279],
}

/// A question under way. One about a group keeps the membership for as long as it lasts.
pub struct Inquiry {
    manager: Manager,
    id: u32,
}

impl Inquiry {
    /// `source` is an address of `interface`. For a neighbour, it is of the same family.
    pub fn start(
        manager: Manager,
        interface: u32,
        source: IpAddr,
        about: IpAddr,
        membership: Membership,
    ) -> Result<Self> {
        let mut this = Self { manager, id: 0 };
        let after = [IPOIB_PORT_SPACE.as_bytes(), &[0; 6]];
        this.id = this.ask(CREATE_ID, TAG.as_bytes(), &after)?;
        let source = socket_address(source, interface);
        if about.is_multicast() {
            this.join(&source, about, membership)?;
        } else {
            let (neighbour, rest) = (socket_address(about, interface), [this.id, TIMEOUT_MS]);
            this.command(RESOLVE_IP, &[&source, &neighbour, rest.as_bytes()], 0)?;
        }
        Ok(this)
    }

    fn join(&mut self, source: &[u8], group: IpAddr, membership: Membership) -> Result<()> {
        let id = self.id;
        self.command(BIND_IP, &[&[0; 8], source, id.as_bytes()], 0)?;
        let len = match group {
            IpAddr::V4(_) => size_of::<libc::sockaddr_in>(),
            IpAddr::V6(_) => size_of::<libc::sockaddr_in6>(),
        };
        let (terms, group) = ([len as u16, membership as u16], socket_address(group, 0));
        // The address lies in a `sockaddr_storage`.
        let storage: &[u8] = &[&group[..], &[0; 100]].concat();
        let parts = [TAG.as_bytes(), id.as_bytes(), terms.as_bytes(), storage];
        self.ask::<u32>(JOIN_MCAST, &[], &parts).map(drop)
    }

    /// Fails with EAGAIN until there is an answer. Never blocks.
    pub fn answer(&mut self) -> Result<SubnetPath> {
        let event: Event = self.ask(GET_EVENT, &[], &[])?;
        match event.kind {
            ADDRESS_RESOLVED => {
                self.command(RESOLVE_ROUTE, &[[self.id, TIMEOUT_MS].as_bytes()], 0)?;
                Err(Errno::AGAIN)
            }
            ROUTE_RESOLVED => self.route(),
            GROUP_JOINED => Ok(SubnetPath {
                gid: event.gid,
                lid: event.lid,
                source_lid: 0,
                service_level: event.service_level,
                traffic_class: event.traffic_class,
                hop_limit: event.hop_limit,
                flow_label: event.flow_label,
                rate: event.rate,
                terms: Terms::Group {
                    queue_key: event.queue_key,
                },
            }),
            _ => Err(Errno::HOSTUNREACH),
        }
    }

    fn route(&mut self) -> Result<SubnetPath> {
        let routes: Routes = self.ask(QUERY_ROUTE, &[], &[[self.id, 0].as_bytes()])?;
        let [record, _] = routes.records;
        let path = SubnetPath {
            gid: record.gid,
            lid: u16::from_be_bytes(record.lid),
            source_lid: u16::from_be_bytes(record.source_lid),
            service_level: record.service_level,
            traffic_class: record.traffic_class,
            hop_limit: record.hop_limit,
            flow_label: u32::from_be_bytes(record.flow_label),
            rate: record.rate,
            terms: Terms::Port {
                mtu_code: record.mtu,
            },
        };
        (routes.count > 0).then_some(path).ok_or(Errno::HOSTUNREACH)
    }

    /// A command that has, between these parts, the address that its response is written to.
    fn ask<R: FromBytes + IntoBytes>(
        &mut self,
        code: u32,
        before: &[u8],
        after: &[&[u8]],
    ) -> Result<R> {
        let mut response = R::new_zeroed();
        let address = (&raw mut response).expose_provenance() as u64;
        let parts = [&[before, address.as_bytes()], after].concat();
        self.command(code, &parts, size_of::<R>())?;
        // SAFETY: it is a local value. The compiler cannot see that a write to a file changes it.
        Ok(unsafe { (&raw const response).read_volatile() })
    }

    fn command(&mut self, code: u32, parts: &[&[u8]], response_len: usize) -> Result<()> {
        let body = parts.concat();
        let lens = [body.len() as u16, response_len as u16];
        (self.manager)(&[code.as_bytes(), lens.as_bytes(), &body].concat())
    }
}

/// With port 0, in the room of a `sockaddr_in6`.
fn socket_address(ip: IpAddr, interface: u32) -> [u8; 28] {
    let mut bytes = [0; 28];
    bytes[..2].copy_from_slice(&u16::from(family_of(ip)).to_ne_bytes());
    match ip {
        IpAddr::V4(v4) => bytes[4..8].copy_from_slice(&v4.octets()),
        IpAddr::V6(v6) => {
            bytes[8..24].copy_from_slice(&v6.octets());
            if v6.is_unicast_link_local() {
                bytes[24..].copy_from_slice(&interface.to_ne_bytes());
            }
        }
    }
    bytes
}
