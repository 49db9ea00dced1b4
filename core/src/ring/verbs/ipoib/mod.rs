//! What the ring needs on an IPoIB interface: a UD queue pair, address handles and groups.

mod directory;
mod groups;
mod outbox;
mod resolver;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use directory::Directory;
pub use groups::Groups;
pub use outbox::Outbox;
pub use resolver::Subnet;

use super::bindings as c;
use super::completions::Completion;
use super::context::{Context, is_mlx5};
use super::queue_pair::{PairKind, QueuePair};
use crate::proto::ipoib::{self, Address, Gid};
use crate::proto::{FlowKey, is_for_a_group};
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::network::subnet::{Membership, OpenManager, Terms};
use crate::sys::network::{Interface, IpoibLink};
use crate::sys::{Errno, Result, await_condition};
use resolver::Resolver;

/// How long the service thread waits for an answer that it cannot go on without.
const SUBNET_TIMEOUT: Duration = Duration::from_millis(250);
const FULL_MEMBER: u16 = 0x8000;
/// IBV_QPF_GRH_REQUIRED, a macro that bindgen cannot follow.
const GRH_REQUIRED: u8 = 1;

/// The bytes that an `ibv_mtu` stands for.
fn mtu_bytes(code: u32) -> usize {
    128 << code.min(5)
}

pub struct Ipoib {
    pub directory: Arc<Directory>,
    pub outbox: Outbox,
    pub inlet: Inlet,
}

impl Ipoib {
    /// Also makes the queue pair, which has to outlive the rest.
    pub fn open(
        context: &Arc<Context>,
        device: &c::ibv_device_attr_ex,
        port: u8,
        (interface, link): (&Interface, IpoibLink),
        open_manager: OpenManager,
    ) -> Result<(QueuePair, Self), Obstacle> {
        let own = Address::from(link.address);
        let state = context.query_port(port).map_err(|_| Reason::DeviceFailed)?;
        let largest_packet = interface.mtu as usize + ipoib::HEADER;
        if largest_packet > mtu_bytes(state.active_mtu) {
            return Err(Reason::InterfaceUnsuitable.into());
        }
        let (source_index, own_gid) = context.find_gid(port, &own.gid).ok_or(Obstacle::NoDevice)?;
        let partition = Address::from(link.broadcast).partition();
        let partition_index =
            find_partition(context, port, &state, partition).ok_or(Obstacle::LinkDown)?;
        let subnet = Subnet {
            open_manager,
            interface: interface.index,
            port,
            source_index,
            path_bits_mask: (1 << state.lmc.min(7)) - 1,
            needs_grh: state.flags & GRH_REQUIRED != 0,
            largest_packet,
        };
        let queue_key = find_queue_key(&subnet).map_err(|error| {
            log::info!("verbs: cannot ask for the interface's Q_Key: {error}");
            Reason::NoSubnetPath
        })?;

        let largest_received = ipoib::GRH + mtu_bytes(state.active_mtu);
        let open = |transport| QueuePair::open(context, device, port, largest_received, transport);
        let pair = match open(PairKind::InPlaceOf { qpn: own.qpn }) {
            // mlx5 takes a rule for such a queue pair, and points it at a receive queue that it lacks.
            Err(Obstacle::NoRawPackets) if !is_mlx5(&device.orig_attr) => {
                open(PairKind::Datagram {
                    partition_index,
                    queue_key,
                })
            }
            outcome => outcome,
        }?;
        // SAFETY: the resolver goes when `Self` is dropped, which is before the pair's domain.
        let resolver = unsafe { Resolver::new(subnet, Arc::clone(context), pair.domain()) };
        let directory = Directory::new(interface.index, resolver);
        let this = Self {
            outbox: Outbox::new(Arc::clone(&directory), pair.depths.send, queue_key),
            inlet: Inlet {
                own_gid,
                own_mac: interface.mac,
            },
            directory,
        };
        Ok((pair, this))
    }
}

/// The attachments that stand for groups' rules.
pub struct Memberships {
    directory: Arc<Directory>,
    pub groups: Groups,
    /// The group that each such rule has made us a member of.
    members: FxHashMap<FlowKey, Gid>,
}

impl Memberships {
    pub fn new(ipoib: &Ipoib, device: &c::ibv_device_attr) -> Self {
        Self {
            directory: Arc::clone(&ipoib.directory),
            groups: Groups::new(device),
            members: FxHashMap::default(),
        }
    }

    /// Takes the place of a group's rule: the queue pair then gets copies, whatever their port.
    pub fn attach(&mut self, pair: &QueuePair, key: &FlowKey) -> Result<(), Reason> {
        let path = self.directory.await_group(key.local().ip())?;
        self.groups.join(pair, path.gid, path.lid)?;
        self.members.insert(*key, path.gid);
        Ok(())
    }

    pub fn follow_removal(&mut self, pair: &QueuePair, key: &FlowKey) -> Result<()> {
        (self.members.remove(key)).map_or(Ok(()), |gid| self.groups.leave(pair, gid))
    }
}

impl Drop for Ipoib {
    fn drop(&mut self) {
        self.outbox.clear();
        self.directory.close();
    }
}

/// A port can be both a full and a limited member. The interface's key always has the top bit.
fn find_partition(context: &Context, port: u8, state: &c::ibv_port_attr, key: u16) -> Option<u16> {
    let key_at = |index: u16| {
        let (query, mut found) = (context.library.ibv_query_pkey, 0);
        // SAFETY: the context is open.
        let code = unsafe { query(context.as_ptr(), port, index.into(), &mut found) };
        (code == 0).then_some(u16::from_be(found))
    };
    [key | FULL_MEMBER, key & !FULL_MEMBER]
        .into_iter()
        .find_map(|wanted| (0..state.pkey_tbl_len).find(|&index| key_at(index) == Some(wanted)))
}

/// Every group of the link has the broadcast group's Q_Key, and every host is in this one already.
fn find_queue_key(subnet: &Subnet) -> Result<u32> {
    const ALL_HOSTS: IpAddr = IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1));
    let (mut inquiry, mut answer) = (subnet.ask(ALL_HOSTS, Membership::Full)?, Err(Errno::AGAIN));
    await_condition(SUBNET_TIMEOUT, || {
        answer = inquiry.answer();
        answer != Err(Errno::AGAIN)
    });
    match answer?.terms {
        Terms::Group { queue_key } => Ok(queue_key),
        Terms::Port { .. } => Err(Errno::PROTO),
    }
}

/// Turns what the queue pair receives into frames.
#[derive(Clone, Copy)]
pub struct Inlet {
    own_gid: Gid,
    own_mac: [u8; 6],
}

impl Inlet {
    /// Echoes get our own address as their source, which has the receiver discard them. So does
    /// unicast that was sent to a group: no rule has matched it, and the kernel has it too.
    #[inline]
    pub fn frame<'a>(&self, buffer: &'a mut [u8], done: &Completion) -> &'a mut [u8] {
        let sender = ipoib::sender_to_group(buffer).filter(|_| done.flags & c::IBV_WC_GRH != 0);
        let packet = buffer.get(ipoib::GRH + ipoib::HEADER..).unwrap_or_default();
        let is_unwanted =
            sender.is_some_and(|sender| sender == self.own_gid || !is_for_a_group(packet));
        let source = (self.own_mac).map(|byte| if is_unwanted { byte } else { !byte });
        ipoib::to_frame(buffer, self.own_mac, source)
    }
}
