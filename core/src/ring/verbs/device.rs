//! The parts put together, as a [`Nic`].

use std::os::fd::RawFd;
use std::time::Duration;

use super::bindings as c;
use super::context::Context;
use super::device_pages::Mappings;
use super::discovery::{self, Port};
use super::health::Health;
use super::library::explain;
use super::queue_pair::QueuePair;
use super::receiver::Receiver;
use super::rules::Rules;
use super::sender::Sender;
use crate::proto::FlowKey;
use crate::ring::FlowTag;
use crate::ring::nic::{Frames, Nic, RuleId};
use crate::stats::{Reason, RingStats};
use crate::sys::await_condition;
use crate::sys::network::{Interface, InterfaceKind};

const ETHERNET_HEADER: usize = 14;
const VLAN_TAG: usize = 4;

/// The longest that each step of tearing down waits for the device.
const DRAIN_LIMIT: Duration = Duration::from_millis(100);

/// The fields are in the order in which they have to be destroyed.
struct Verbs {
    rules: Rules,
    receiver: Receiver,
    sender: Sender,
    health: Health,
    pair: QueuePair,
    context: Context,
    port: u8,
    largest_frame: usize,
}

// SAFETY: libibverbs ties no object to a thread, and the pointers lead only to what `Verbs` owns.
unsafe impl Send for Verbs {}

/// Opens the verbs device behind `interface`. It takes milliseconds and calls libc, so it is for
/// the service thread.
pub fn open(interface: &Interface, stats: RingStats) -> Result<Box<dyn Nic>, Reason> {
    let older_mappings = Mappings::now();
    let Port {
        context,
        number: port,
        mtu,
    } = discovery::find(interface)?;
    let device = (context.query_device()).map_err(|error| explain("query the device", error))?;
    let link = (context.query_port(port)).map_err(|error| explain("query the port", error))?;
    if u32::from(link.link_layer) != c::IBV_LINK_LAYER_ETHERNET {
        return Err(Reason::NoRawPackets);
    }
    if link.state != c::IBV_PORT_ACTIVE || !interface.is_running {
        return Err(Reason::LinkDown);
    }

    // A frame that overruns its buffer stops the queue, so there is room for all the port lets in.
    let largest_received = mtu as usize + ETHERNET_HEADER + 2 * VLAN_TAG;
    let pair = QueuePair::open(&context, &device, port, largest_received)?;
    let receiver = Receiver::start(&context, &pair, interface.mac, stats.clone())
        .map_err(|error| explain("fill the receive queue", error))?;
    let health =
        Health::watch(&context, port).map_err(|error| explain("watch the device", error))?;
    match older_mappings {
        Some(older) => (older.keep_newer_from_children(&context.commands.fd))
            .map_err(|error| explain("keep the device's pages from children", error))?,
        None => log::info!("verbs: without /proc, a forked child keeps the device open"),
    }
    let tag = match interface.kind {
        InterfaceKind::Vlan { .. } => VLAN_TAG,
        _ => 0,
    };
    log::debug!(
        "verbs: {:?} is port {port}, with {:?}",
        interface.name,
        pair.depths
    );
    Ok(Box::new(Verbs {
        rules: Rules::new(interface, port, &pair),
        receiver,
        sender: Sender::new(&pair, &device, stats),
        health,
        pair,
        context,
        port,
        largest_frame: interface.mtu as usize + ETHERNET_HEADER + tag,
    }))
}

impl Verbs {
    fn reclaim(&mut self) {
        let outcome = self.sender.reclaim(&self.context, &self.pair);
        self.health.require("send", outcome);
    }
}

impl Nic for Verbs {
    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> Result<RuleId, Reason> {
        self.health.verdict()?;
        let installed = self.rules.install(&self.context, &self.pair, key, tag);
        installed.map_err(|error| match explain("install a steering rule", error) {
            Reason::NoPrivilege => Reason::NoPrivilege,
            _ => Reason::RuleRefused,
        })
    }

    fn remove(&mut self, rule: RuleId) {
        self.context.follow_descriptors();
        // Only closing the device gets rid of a rule that it keeps.
        let outcome = self.rules.remove(rule);
        self.health.require("remove a steering rule", outcome);
    }

    fn receive(&mut self, frames: &mut Frames) {
        let outcome = self.receiver.receive(&self.context, &self.pair, frames);
        self.health.require("receive", outcome);
    }

    fn refill(&mut self, buffers: &[u64]) {
        for &buffer in buffers {
            self.receiver.recycle(&self.pair, buffer);
        }
        let outcome = self.receiver.replenish(&self.context, &self.pair);
        self.health.require("refill the receive queue", outcome);
    }

    fn largest_frame(&self) -> usize {
        self.largest_frame
    }

    fn offloads_checksums(&self) -> bool {
        self.sender.offloads_checksums()
    }

    fn queue(&mut self, len: usize, write: &mut dyn FnMut(&mut [u8])) -> bool {
        if self.sender.is_full(&self.pair) {
            self.reclaim();
        }
        self.health.verdict().is_ok() && self.sender.queue(&self.pair, len, write)
    }

    fn flush(&mut self) {
        let outcome = self.sender.flush(&self.context, &self.pair);
        self.health.require("send", outcome);
    }

    fn arm(&mut self) {
        let outcome = self.pair.received.arm(&self.context);
        self.health.require("ask for a wake-up", outcome);
    }

    fn arrivals(&self) -> RawFd {
        self.pair.channel.fd()
    }

    fn acknowledge(&mut self) {
        let outcome = self.pair.channel.clear(&self.context);
        self.health.require("take a wake-up", outcome);
    }

    fn alarms(&self) -> Option<RawFd> {
        Some(self.health.alarms())
    }

    fn check_health(&mut self) -> Result<(), Reason> {
        self.health.take_events(&self.context);
        self.reclaim();
        self.health.verdict()
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        let (context, pair) = (&self.context, &self.pair);
        context.follow_descriptors();
        self.rules.clear();
        if self.health.verdict().is_ok() {
            self.sender.linger(context, pair, DRAIN_LIMIT);
        }
        // In the error state the device hands every buffer back.
        if pair.enter(context, c::IBV_QPS_ERR, self.port).is_ok() {
            await_condition(DRAIN_LIMIT, || self.receiver.drain(context, pair));
        }
        context.follow_descriptors();
    }
}
