//! The parts put together, as a [`Nic`].

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::bindings as c;
use super::completions::Poll;
use super::device_pages::Mappings;
use super::discovery::{self, Port};
use super::health::Health;
use super::ipoib::{Ipoib, Memberships};
use super::library::explain;
use super::originals::Originals;
use super::queue_pair::{PairKind, QueuePair};
use super::receiver::Receiver;
use super::sender::Sender;
use super::steerer::Steerer;
use crate::proto::layout::VLAN_TAG;
use crate::proto::{ETHERNET_HEADER, FlowKey, FrameError, Framing};
use crate::ring::FlowTag;
use crate::ring::bpf::ring_buffer::{IN_RING_BUFFER, RingBuffer};
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::{Frame, Frames, NextHops, Nic, RuleTable, Traits};
use crate::stats::{Reason, RingStats};
use crate::sys::network::subnet::{self, OpenManager};
use crate::sys::network::{Interface, InterfaceKind};
use crate::sys::private_fd::{Passed, PrivateFd};
use crate::sys::{self, await_condition};

/// The longest that each step of tearing down waits for the device.
const DRAIN_LIMIT: Duration = Duration::from_millis(100);

/// The fields are in the order in which they have to be destroyed.
pub(super) struct Verbs {
    pub steerer: Arc<Steerer>,
    receiver: Receiver,
    /// From the first socket that shares its flows with others.
    originals: Option<Originals>,
    overflows: Arc<AtomicU64>,
    stats: RingStats,
    sender: Sender,
    health: Health,
    pub ipoib: Option<Ipoib>,
    pub pair: Arc<QueuePair>,
    largest_frame: usize,
    framing: Framing,
    was_bare: bool,
}

// SAFETY: libibverbs ties no object to a thread, and the pointers lead only to what `Verbs` owns.
unsafe impl Send for Verbs {}

/// Opens the verbs device behind `interface`. It takes milliseconds and calls libc, so it is for
/// the service thread.
pub fn open(interface: &Interface, stats: RingStats) -> Result<Box<dyn Nic>, Obstacle> {
    let verbs = open_with(interface, stats, subnet::open_manager, can_steer)?;
    Ok(Box::new(verbs))
}

/// Any InfiniBand device has UD queue pairs, but one that cannot steer could only send.
pub(super) fn can_steer(device: &c::ibv_device_attr) -> bool {
    device.device_cap_flags & c::IBV_DEVICE_MANAGED_FLOW_STEERING != 0
}

pub(super) fn open_with(
    interface: &Interface,
    stats: RingStats,
    open_manager: OpenManager,
    suits_ipoib: fn(&c::ibv_device_attr) -> bool,
) -> Result<Verbs, Obstacle> {
    if matches!(interface.kind, InterfaceKind::Ipoib(link) if link.is_in_connected_mode) {
        return Err(Reason::ConnectedMode.into());
    }
    let older_mappings = Mappings::now();
    let Port {
        context,
        number: port,
        mtu,
        is_bare,
        hears_standby_ports,
    } = discovery::find(interface)?;
    let device = (context.query_device()).map_err(explain("query the device"))?;
    let link = (context.query_port(port)).map_err(explain("query the port"))?;
    let is_suitable = match interface.kind {
        InterfaceKind::Ipoib(_) => suits_ipoib(&device.orig_attr),
        _ => u32::from(link.link_layer) == c::IBV_LINK_LAYER_ETHERNET,
    };
    if !is_suitable {
        return Err(Obstacle::NoRawPackets);
    }
    discovery::check_vlans(interface)?;
    if link.state != c::IBV_PORT_ACTIVE || !interface.is_running {
        return Err(Obstacle::LinkDown);
    }

    // A frame that overruns its buffer stops the queue, so there is room for all the port lets in.
    let largest_received = mtu as usize + ETHERNET_HEADER + 2 * VLAN_TAG;
    let context = Arc::new(context);
    let (pair, ipoib) = match interface.kind {
        InterfaceKind::Ipoib(link) => {
            Ipoib::open(&context, &device, port, (interface, link), open_manager)
                .map(|(pair, ipoib)| (pair, Some(ipoib)))?
        }
        _ => {
            let transport = PairKind::RawPacket;
            let pair = QueuePair::open(&context, &device, port, largest_received, transport)?;
            (pair, None)
        }
    };
    let receiver = Receiver::start(&pair, interface.mac, stats.clone())
        .map_err(explain("fill the receive queue"))?;
    let health =
        Health::watch(&context, port, ipoib.is_some()).map_err(explain("watch the device"))?;
    match older_mappings {
        Some(older) => (older.keep_newer_from_children(&context.commands.fd))
            .map_err(explain("keep the device's pages from children"))?,
        None => log::info!("verbs: without /proc, a forked child keeps the device open"),
    }
    let vlan = match interface.kind {
        InterfaceKind::Vlan { id, .. } => Some(id),
        _ => None,
    };
    let (name, depths) = (&interface.name, pair.depths);
    log::debug!("verbs: {name:?} is port {port}, with {depths:?}");
    let pair = Arc::new(pair);
    let members = (ipoib.as_ref()).map(|ipoib| Memberships::new(ipoib, &device.orig_attr));
    let steerer = Steerer::new(
        &pair,
        &device.orig_attr,
        interface,
        members,
        hears_standby_ports,
    );
    Ok(Verbs {
        steerer: Arc::new(steerer),
        receiver,
        originals: None,
        overflows: Arc::default(),
        sender: Sender::new(&pair, &device, stats.clone()),
        stats,
        health,
        ipoib,
        pair,
        largest_frame: interface.mtu as usize + ETHERNET_HEADER + vlan.map_or(0, |_| VLAN_TAG),
        was_bare: is_bare,
        framing: Framing {
            mac: interface.mac,
            vlan,
            accepts_unfinished_checksum: false,
        },
    })
}

impl Verbs {
    /// [`discovery::check_vlans`] cannot see a VLAN in another namespace. Where there may be one, the
    /// first frame ends the ring. Elsewhere Linux would drop that too.
    #[inline(never)]
    fn look_for_other_vlans(&mut self, frames: &[Frame]) {
        // SAFETY: their buffers have not been refilled.
        let open = |frame: &Frame| self.framing.open(unsafe { &*frame.bytes }).err();
        if frames
            .iter()
            .any(|frame| open(frame) == Some(FrameError::Foreign))
        {
            let cause = format_args!("a rule has caught a frame of another VLAN");
            self.health.fail(Obstacle::OtherVlan, cause);
        }
    }

    /// `frames` has room.
    #[inline(always)]
    fn receive_from_pair(&mut self, frames: &mut Frames) {
        match self.receiver.begin_poll(&self.pair) {
            Ok(None) => {}
            Ok(Some(poll)) => self.take_frames(poll, frames),
            Err(error) => self.health.require("receive", Err(error)),
        }
    }

    #[inline(never)]
    fn take_frames(&mut self, poll: Poll, frames: &mut Frames) {
        let (receiver, poll, first) = (&mut self.receiver, (&*self.pair, poll), frames.len());
        let outcome = match &self.ipoib {
            None => receiver.receive(poll, frames, |frame, _| frame),
            Some(ipoib) => take_packets(receiver, poll, ipoib, frames),
        };
        self.health.require("receive", outcome);
        if self.ipoib.is_none() && (!self.was_bare || self.health.have_gids_changed) {
            self.look_for_other_vlans(&frames[first..]);
        }
    }

    #[inline(never)]
    fn receive_with_originals(&mut self, frames: &mut Frames) {
        let end = (self.originals.as_mut()).and_then(|it| it.receive_before(frames, &self.stats));
        if !frames.is_full() {
            self.receive_from_pair(frames);
        }
        if let Some((originals, end)) = self.originals.as_mut().zip(end) {
            originals.buffer.receive(end, frames, &self.stats);
        }
    }

    /// On a full queue, or on IPoIB.
    #[inline(never)]
    fn queue_otherwise(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        if self.sender.is_full(&self.pair) {
            self.reclaim();
        }
        let address = |place, frame: &mut [u8], request: &mut _| match &mut self.ipoib {
            None => Some(0),
            Some(Ipoib { outbox, .. }) => outbox.address(place, frame, request),
        };
        self.health.verdict().is_ok() && self.sender.queue(&self.pair, len, write, address)
    }

    fn reclaim(&mut self) {
        let outcome = self.sender.reclaim(&self.pair);
        self.health.require("send", outcome);
    }
}

#[inline(never)]
fn take_packets(
    receiver: &mut Receiver,
    poll: (&QueuePair, Poll),
    Ipoib { inlet, .. }: &Ipoib,
    frames: &mut Frames,
) -> sys::Result<()> {
    receiver.receive(poll, frames, |buffer, done| inlet.frame(buffer, done))
}

// SAFETY: a received buffer goes back to the device only in `refill`, and lives as long as it.
unsafe impl Nic for Verbs {
    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> Result<(), Reason> {
        self.health.verdict()?;
        self.steerer.install(key, tag)
    }

    fn remove(&mut self, key: FlowKey) {
        let outcome = self.steerer.remove(&key);
        self.health.require("remove a steering rule", outcome);
    }

    fn slow_rules(&self) -> Option<Arc<dyn RuleTable>> {
        Some(self.steerer.clone())
    }

    fn anchor(&self) -> Passed {
        Passed::from(&self.pair.context.commands.fd)
    }

    fn traits(&self) -> Traits {
        Traits {
            overflows: Arc::clone(&self.overflows),
            ..Traits::default()
        }
    }

    fn ring_buffer(&self) -> Option<&PrivateFd> {
        Some(&self.originals.as_ref()?.buffer.map)
    }

    fn adopt_ring_buffer(&mut self, mut buffer: RingBuffer) -> sys::Result<()> {
        buffer.overflows = Arc::clone(&self.overflows);
        self.originals = Some(Originals::new(buffer, &self.pair)?);
        Ok(())
    }

    fn receive(&mut self, frames: &mut Frames) {
        if self.originals.is_some() {
            self.receive_with_originals(frames);
        } else if !frames.is_full() {
            self.receive_from_pair(frames);
        }
    }

    fn gaps(&self) -> u64 {
        self.receiver.gaps
    }

    fn refill(&mut self, buffers: &[u64]) {
        for &buffer in buffers.iter().filter(|&&buffer| buffer != IN_RING_BUFFER) {
            self.receiver.recycle(&self.pair, buffer);
        }
        if let Some(originals) = self
            .originals
            .as_ref()
            .filter(|_| buffers.contains(&IN_RING_BUFFER))
        {
            originals.buffer.release();
        }
        let outcome = self.receiver.replenish(&self.pair);
        self.health.require("refill the receive queue", outcome);
    }

    fn largest_frame(&self) -> usize {
        self.largest_frame
    }

    fn offloads_checksums(&self) -> bool {
        self.sender.offloads_checksums()
    }

    fn next_hops(&self) -> Option<Arc<dyn NextHops>> {
        Some(self.ipoib.as_ref()?.directory.clone())
    }

    #[inline(always)]
    fn queue(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let (sender, pair) = (&mut self.sender, &*self.pair);
        match self.ipoib.is_none() && !sender.is_full(pair) && self.health.verdict().is_ok() {
            true => sender.queue(pair, len, write, |_, _, _| Some(0)),
            false => self.queue_otherwise(len, write),
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        let outcome = self.sender.flush(&self.pair);
        self.health.require("send", outcome);
    }

    fn stamp_frames(&mut self) {
        self.receiver.wants_time = true;
    }

    fn review_sends(&mut self) {
        self.reclaim();
    }

    fn arm(&mut self) {
        let outcome = self.pair.received.arm(&self.pair.context);
        self.health.require("ask for a wake-up", outcome);
        (self.originals.iter_mut()).for_each(|it| it.buffer.want_wake_ups(true));
    }

    fn arrivals(&self) -> RawFd {
        let all = self.originals.as_ref().map(|it| &it.all_arrivals);
        all.unwrap_or(self.pair.channel.events()).number()
    }

    fn acknowledge(&mut self) {
        let outcome = self.pair.channel.clear(&self.pair.context);
        self.health.require("take a wake-up", outcome);
        (self.originals.iter_mut()).for_each(|it| it.buffer.want_wake_ups(false));
    }

    fn alarms(&self) -> Option<RawFd> {
        Some(self.health.alarms())
    }

    fn check_health(&mut self) -> Result<(), Obstacle> {
        // A guardian that has died has left its rules in the NIC, until the device is closed.
        if self.steerer.has_lease_lapsed() {
            return Err(Obstacle::NoPrivilege);
        }
        self.health.take_events(&self.pair.context);
        if let Some(ipoib) = &self.ipoib {
            ipoib.directory.review(self.health.take_subnet_change());
        }
        self.reclaim();
        self.health.verdict()
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        let (pair, context) = (&self.pair, &self.pair.context);
        context.follow_descriptors();
        self.steerer.clear();
        if self.health.verdict().is_ok() {
            self.sender.drain(pair, DRAIN_LIMIT);
        }
        // In the error state the device hands every buffer back.
        if pair.enter(c::IBV_QPS_ERR).is_ok() {
            await_condition(DRAIN_LIMIT, || self.receiver.drain(pair));
        }
        context.follow_descriptors();
    }
}
