//! Opening the ring as far as the interface does not notice.

use super::attachment::{Program, WAYS_TO_COPY};
use super::netdev::Netdev;
use super::packet_socket;
use super::uplink::{Uplink, failed};
use super::zero_copy::Plan;
use crate::config;
use crate::guardian::message::{Order, Request};
use crate::guardian::{Tuple, ask_once, contact};
use crate::proto::ETHERNET_HEADER;
use crate::stats::Reason;
use crate::sys::network::{Interface, xdp_program_on};

/// The ring that an interface would get.
pub struct XdpRing {
    /// How many queues, and the bytes that they lock; or why there are none.
    pub zero_copy: Result<(u32, usize), &'static str>,
    /// Linux 6.3 and later tell.
    pub has_native_hook: Option<bool>,
    /// That rules both hooks out.
    pub always_merges: bool,
    pub queues: u32,
    pub largest_mtu: u32,
}

/// Loads the program without attaching it.
pub fn xdp(interface: &Interface) -> Result<XdpRing, Reason> {
    let Uplink { device, .. } = Uplink::of(interface)?;
    let program = Program::load(&WAYS_TO_COPY).map_err(failed(interface, "load its program"))?;
    packet_socket::open(interface.index).map_err(failed(interface, "open a packet socket"))?;
    let netdev = Netdev::open(device.index).map_err(failed(interface, "open netlink"))?;
    let plan = match config::current().xdp_copy_only {
        true => Err("`ACCEL_XDP_MODE` rules zero-copy out"),
        false => Plan::of(interface),
    };
    Ok(XdpRing {
        zero_copy: plan.map(|plan| (plan.queues, plan.bytes())),
        has_native_hook: netdev.features().map(|it| it.has_native_hook),
        always_merges: netdev.may_always_merge(),
        queues: netdev.receive_queues().unwrap_or(1),
        largest_mtu: (program.copying.longest_frame() - ETHERNET_HEADER) as u32,
    })
}

/// The id of a program on the interface's device that is not our guardian's.
pub fn foreign_xdp_program(interface: &Interface) -> Option<u32> {
    let device = Uplink::of(interface).ok()?.device;
    let request = Request {
        interface: device.index,
        ..Request::new(Order::FindProgram, Tuple::default())
    };
    let is_guardians = || {
        let channel = contact::connect(config::current().guardian_dir.as_deref()?).ok()?;
        ask_once(channel, request, &[], &[]).ok()
    };
    xdp_program_on(&device).filter(|_| is_guardians().is_none())
}
