//! Opening the ring on an interface.

use std::sync::Arc;

use super::attachment::Attachment;
use super::link_check::LinkCheck;
use super::netdev::Netdev;
use super::nic::{Holder, XdpNic};
use super::packet_socket::PacketSender;
use super::rules::Rules;
use super::seat::{Access, Seat, Token};
use super::uplink::{Uplink, failed};
use super::zero_copy::{self, Queues};
use crate::config::{Settings, Spin};
use crate::guardian::{self, AWAITING_GUARDIAN, Lease, NO_PRIVILEGE};
use crate::proto::ETHERNET_HEADER;
use crate::ring::bpf::ring_buffer::RingBuffer;
use crate::ring::bpf::{self, Hook};
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::Nic;
use crate::stats::RingStats;
use crate::sys::clock::Moment;
use crate::sys::network::{Interface, InterfaceKind};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno};

/// Takes a seat on the guardian's program, or with no guardian attaches one. It takes tens of
/// milliseconds. It fails with [`Obstacle::Starting`] while a guardian starts, and if it `may_wait`
/// also while one could.
pub fn open(
    interface: &Interface,
    settings: &Settings,
    may_wait: bool,
    stats: RingStats,
) -> Result<Box<dyn Nic>, Obstacle> {
    let uplink = Uplink::of(interface)?;
    let contact = match guardian::reach(true) {
        Err(AWAITING_GUARDIAN) => return Err(Obstacle::Starting),
        // A program of our own would lock every other process out.
        Err(_) if may_wait && guardian::could_start() => return Err(Obstacle::Starting),
        contact => contact.ok().filter(|_| guardian::is_of_our_namespace()),
    };
    let make = || Ok((bpf::proof_of_privilege()?, Token::new()?));
    let credentials = match make().map_err(failed(interface, "show its privileges")) {
        Err(Obstacle::NoPrivilege) => None,
        made => Some(made?),
    };
    let wants_queues = !settings.xdp_copy_only && zero_copy::allows_mtu(interface.mtu);
    let shown = credentials.as_ref().map(|(proof, token)| [proof, &token.0]);
    let taken = (contact.filter(|contact| contact.offer.lends || shown.is_some()))
        .map(|contact| Lease::take(contact.tenure, interface.index, shown, wants_queues));
    // A guardian may have fewer privileges than we.
    let taken = taken.filter(|taken| !matches!(taken, Err(NO_PRIVILEGE)));
    let (holder, access) = match (taken, &credentials) {
        (Some(taken), _) => {
            let (lease, answer) = taken.map_err(Obstacle::Other)?;
            let access = Access::try_from(answer).map_err(failed(interface, "take its files"))?;
            (Holder::Guardian(lease), access)
        }
        (_, Some((_, token))) => {
            let attachment =
                Attachment::for_one_ring(&uplink.device, wants_queues && uplink.vlan == 0)?;
            let place = (interface, &uplink);
            let (seat, access) =
                Seat::take(Arc::new(attachment), place, Some(token), wants_queues)?;
            (Holder::Process(seat), access)
        }
        (_, None) => return Err(Obstacle::NoPrivilege),
    };
    let (token, polls_driver) = (
        credentials.map(|it| it.1),
        settings.receive_spin == Spin::Forever,
    );
    let nic = drive(
        (holder, access, token),
        (interface, &uplink),
        polls_driver,
        stats,
    );
    Ok(Box::new(
        nic.map_err(failed(interface, "map its ring buffer"))?,
    ))
}

fn take_queues(holder: &Holder, count: u8, polls_driver: bool) -> sys::Result<Queues> {
    let take = |index| {
        let files = match holder {
            Holder::Guardian(lease) => lease.take_queue(),
            Holder::Process(seat) => seat.queue(index),
        };
        // The kernel leaves out descriptors for which there is no room.
        files?.try_into().map_err(|_| Errno::MFILE)
    };
    let files = (0..count.into()).map(take).collect::<sys::Result<_>>()?;
    Queues::adopt(files, polls_driver)
}

pub(super) fn drive(
    (holder, access, token): (Holder, Access, Option<Token>),
    (interface, uplink): (&Interface, &Uplink),
    polls_driver: bool,
    stats: RingStats,
) -> sys::Result<XdpNic> {
    let (terms, name) = (access.terms, &interface.name);
    let ring_buffer = RingBuffer::new(access.ring_buffer)?;
    let rules = (access.rules).map(|map| Rules::new(map, terms, interface, uplink));
    let mut rules = rules.transpose()?;
    let queues = (terms.queues > 0).then(|| take_queues(&holder, terms.queues, polls_driver));
    let queues = queues.transpose().unwrap_or_else(|error| {
        log::info!("{name}: cannot take the zero-copy queues: {error}");
        rules.iter_mut().for_each(Rules::forgo_queues);
        None
    });
    let watch = |queues: &Queues| PrivateFd::watching(queues.sockets().chain([&ring_buffer.map]));
    let all_arrivals = queues.as_ref().map(watch).transpose()?;
    match (&queues, terms.hook) {
        (Some(_), _) => log::info!("{name}: XDP in zero-copy mode, {} queue(s)", terms.queues),
        (None, Hook::Native) => log::info!("{name}: XDP in shared mode, native hook"),
        (None, Hook::Generic) => log::info!(
            "{name}: XDP in shared mode, generic hook; the driver has no native one, \
             or none with this MTU, LRO or number of queues"
        ),
    }
    let largest_frame = (ETHERNET_HEADER + interface.mtu as usize).min(terms.longest_frame());
    Ok(XdpNic {
        ring_buffer,
        queues,
        packets: PacketSender::new(access.sender, largest_frame, stats.clone()),
        all_arrivals,
        rules,
        link_check: LinkCheck::new(access.link, interface, uplink).into(),
        _token: token,
        holder,
        largest_frame,
        // There the program sees what a sender on this host has left to its device.
        accepts_unfinished_checksum: terms.hook == Hook::Generic
            || uplink.device.kind == InterfaceKind::Veth,
        netdev: Netdev::open(interface.index)?,
        opened_at: Moment::now(),
        stats,
    })
}
