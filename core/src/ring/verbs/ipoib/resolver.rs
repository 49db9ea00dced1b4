//! From a next hop to an address handle. It calls libibverbs, so it is for the service thread.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::mtu_bytes;
use crate::proto::ipoib::{Address, is_same_port};
use crate::ring::verbs::bindings as c;
use crate::ring::verbs::context::Context;
use crate::ring::verbs::library::Owned;
use crate::sys::clock::Moment;
use crate::sys::network;
use crate::sys::network::subnet::{Inquiry, Membership, OpenManager, SubnetPath, Terms};
use crate::sys::{Errno, Result};

/// Each question, and each group that is sent to, takes a descriptor.
const MOST_FILES: usize = 64;
/// The kernel repeats a join without end.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const GROUP_QPN: u32 = 0xff_ffff;

/// Our place in the subnet.
pub struct Subnet {
    pub open_manager: OpenManager,
    pub interface: u32,
    pub port: u8,
    pub source_index: u8,
    pub path_bits_mask: u16,
    /// A virtual function's port is told from its siblings by the GID alone.
    pub needs_grh: bool,
    pub largest_packet: usize,
}

impl Subnet {
    pub fn ask(&self, about: IpAddr, membership: Membership) -> Result<Inquiry> {
        let class = |ip: &IpAddr| match ip {
            IpAddr::V4(_) => None,
            IpAddr::V6(v6) => Some(v6.is_unicast_link_local()),
        };
        let addresses = network::interface(self.interface)?.addresses.into_iter();
        let source = addresses
            .filter(|own| about.is_multicast() || own.is_ipv4() == about.is_ipv4())
            .min_by_key(|own| class(own) != class(&about))
            .ok_or(Errno::ADDRNOTAVAIL)?;
        let manager = (self.open_manager)()?;
        Inquiry::start(manager, self.interface, source, about, membership)
    }

    fn attributes(&self, path: &SubnetPath) -> c::ibv_ah_attr {
        let is_group = matches!(path.terms, Terms::Group { .. });
        c::ibv_ah_attr {
            grh: c::ibv_global_route {
                dgid: c::ibv_gid { raw: path.gid },
                flow_label: path.flow_label,
                sgid_index: self.source_index,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            },
            dlid: path.lid,
            sl: path.service_level,
            src_path_bits: (path.source_lid & self.path_bits_mask) as u8,
            static_rate: path.rate,
            is_global: (is_group || path.hop_limit > 0 || self.needs_grh).into(),
            port_num: self.port,
        }
    }
}

/// All that a send needs to know of where it goes.
pub struct Target {
    pub handle: Owned<c::ibv_ah>,
    pub qpn: u32,
    pub path: SubnetPath,
}

// SAFETY: an address handle never changes, and libibverbs ties it to no thread.
unsafe impl Send for Target {}
// SAFETY: as above.
unsafe impl Sync for Target {}

/// A next hop, with its link address unless it is a group.
pub type Question = (IpAddr, Option<Address>);

pub struct Resolver {
    subnet: Subnet,
    /// Every target, so that no other thread ever drops the last reference to one.
    targets: Vec<Arc<Target>>,
    context: Arc<Context>,
    domain: *mut c::ibv_pd,
    asked: FxHashMap<Question, (Inquiry, Moment)>,
    memberships: FxHashMap<IpAddr, Inquiry>,
}

// SAFETY: libibverbs ties no domain to a thread.
unsafe impl Send for Resolver {}

impl Resolver {
    /// # Safety
    /// `domain` must be the context's, and outlive the resolver and its targets.
    pub unsafe fn new(subnet: Subnet, context: Arc<Context>, domain: *mut c::ibv_pd) -> Self {
        Self {
            subnet,
            targets: Vec::new(),
            context,
            domain,
            asked: FxHashMap::default(),
            memberships: FxHashMap::default(),
        }
    }

    /// Takes a step, and fails with EAGAIN if more are needed.
    pub fn resolve(&mut self, question: Question) -> Result<Arc<Target>> {
        let (ip, neighbour) = question;
        let (mut inquiry, since) = match self.asked.remove(&question) {
            Some(asked) => asked,
            None if self.asked.len() >= MOST_FILES / 4 => return Err(Errno::AGAIN),
            None if self.has_no_room_for(ip) => return Err(Errno::MFILE),
            None => (self.subnet.ask(ip, Membership::SendOnly)?, Moment::now()),
        };
        let path = match inquiry.answer() {
            Err(Errno::AGAIN) if since.elapsed() > LONGEST_WAIT => Err(Errno::TIMEDOUT),
            Err(Errno::AGAIN) => {
                self.asked.insert(question, (inquiry, since));
                Err(Errno::AGAIN)
            }
            Ok(path) if ip.is_multicast() => {
                self.memberships.insert(ip, inquiry);
                Ok(path)
            }
            answer => answer,
        }?;
        if let (Terms::Port { mtu_code }, Some(neighbour)) = (path.terms, neighbour) {
            if mtu_bytes(mtu_code) < self.subnet.largest_packet {
                return Err(Errno::MSGSIZE);
            }
            // The kernel has looked the neighbour up again, and it may have changed since.
            if !is_same_port(&path.gid, &neighbour.gid) {
                return Err(Errno::STALE);
            }
        }
        self.target(path, neighbour.map_or(GROUP_QPN, |address| address.qpn))
    }

    fn has_no_room_for(&self, ip: IpAddr) -> bool {
        let is_new_group = ip.is_multicast() && !self.memberships.contains_key(&ip);
        is_new_group && self.memberships.len() + self.asked.len() >= MOST_FILES
    }

    /// A path that has not changed keeps its handle.
    fn target(&mut self, path: SubnetPath, qpn: u32) -> Result<Arc<Target>> {
        let mut known = self.targets.iter();
        if let Some(target) = known.find(|target| (target.path, target.qpn) == (path, qpn)) {
            return Ok(Arc::clone(target));
        }
        let (library, mut attributes) = (self.context.library, self.subnet.attributes(&path));
        self.context.follow_descriptors();
        // SAFETY: the domain is alive.
        let handle = unsafe {
            let make = || (library.ibv_create_ah)(self.domain, &mut attributes);
            Owned::new(make, library.ibv_destroy_ah)
        }?;
        let target = Arc::new(Target { handle, qpn, path });
        self.targets.push(Arc::clone(&target));
        Ok(target)
    }

    /// Lets go of what neither the directory nor a send has a use for.
    pub fn tidy(&mut self, wanted: &[Question]) {
        self.asked.retain(|question, _| wanted.contains(question));
        self.memberships
            .retain(|&ip, _| wanted.contains(&(ip, None)));
        self.context.follow_descriptors();
        self.targets.retain(|target| Arc::strong_count(target) > 1);
    }
}
