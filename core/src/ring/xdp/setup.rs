//! Opening the ring on an interface.

use std::os::fd::AsRawFd;
use std::time::Instant;

use rustix::event::epoll;

use super::bpf::{self, Hook};
use super::netdev::Netdev;
use super::nic::XdpNic;
use super::program;
use super::receiver::Receiver;
use super::rules::Rules;
use super::sender::Sender;
use super::socket::{Socket, await_release};
use super::umem::Shape;
use crate::ring::nic::Nic;
use crate::stats::{Reason, RingStats};
use crate::sys::network::{Interface, InterfaceKind};
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{self, Errno};

const ETHERNET_HEADER_LEN: usize = 14;
/// Past about this, drivers take only a program that copes with frames in several parts.
const LARGEST_PLAIN_MTU: u32 = 3000;
/// The first socket sends from one in so many of its buffers.
const SENDING_SHARE: usize = 8;

/// Attaches our program to `interface` and binds its receive queues. It takes tens of milliseconds.
pub fn open(
    interface: &Interface,
    copy_only: bool,
    stats: RingStats,
) -> Result<Box<dyn Nic>, Reason> {
    if !matches!(
        interface.kind,
        InterfaceKind::Ethernet | InterfaceKind::Veth
    ) {
        return Err(Reason::InterfaceUnsuitable);
    }
    if !interface.is_running {
        return Err(Reason::LinkDown);
    }
    Ok(Box::new(Setup(interface).open(copy_only, stats)?))
}

struct Setup<'a>(&'a Interface);

impl Setup<'_> {
    fn open(&self, copy_only: bool, stats: RingStats) -> Result<XdpNic, Reason> {
        let interface = self.0;
        let netdev = Netdev::open(interface.index).map_err(self.failed("open netlink"))?;
        let queues = netdev
            .receive_queues()
            .map_err(self.failed("count the queues"))?;
        let largest_frame = ETHERNET_HEADER_LEN + interface.mtu as usize;
        let shape = Shape::wanted(largest_frame, queues as usize);

        // Attaching can disturb the link, so all that can fail without it comes first.
        let rules = Rules::new().map_err(self.failed("create the map of rules"))?;
        let socket_map = PrivateFd::open(|| bpf::create_socket_map(queues as usize))
            .map_err(self.failed("create the map of sockets"))?;
        let program = self
            .load(shape, &rules, &socket_map)
            .map_err(self.failed("load the program"))?;
        let may_be_zero_copy = |shape: Shape| {
            !copy_only
                && interface.kind != InterfaceKind::Veth
                && shape.suits_zero_copy(largest_frame)
        };
        let (mut receivers, sender) = open_sockets(queues, shape, may_be_zero_copy, &stats)
            .map_err(self.failed("open the sockets"))?;
        let (link, hook) = self.attach(&program, &netdev)?;

        // A driver in zero-copy mode would bypass the generic hook.
        let copy_only = hook == Hook::Generic;
        for receiver in &mut receivers {
            self.bind(receiver, copy_only, &socket_map)
                .map_err(self.failed("bind a queue"))?;
        }
        let socket_set = (queues > 1).then(|| watch(&receivers)).transpose();
        let socket_set = socket_set.map_err(self.failed("watch the sockets"))?;

        let first = &receivers[0].socket;
        log::info!(
            "{}: AF_XDP in {} mode, {} hook, {queues} queue(s) of {} buffers",
            interface.name,
            if first.is_zero_copy {
                "zero-copy"
            } else {
                "copy"
            },
            if hook == Hook::Native {
                "native"
            } else {
                "generic"
            },
            first.umem.shape.buffers,
        );
        Ok(XdpNic {
            _link: link,
            rules,
            sender,
            receivers,
            next_receiver: 0,
            socket_set,
            largest_frame: largest_frame.min(shape.largest_frame()),
            netdev,
            attached_at: Instant::now(),
            counted_drops: 0,
            stats,
        })
    }

    fn failed(&self, step: &'static str) -> impl Fn(Errno) -> Reason {
        move |error| {
            log::info!("{}: AF_XDP cannot {step}: {error}", self.0.name);
            match error {
                Errno::PERM | Errno::ACCESS => Reason::NoPrivilege,
                Errno::NOBUFS => Reason::MemlockLimit,
                Errno::BUSY => Reason::QueueBusy,
                Errno::NETDOWN => Reason::LinkDown,
                Errno::NODEV | Errno::NXIO => Reason::DeviceFailed,
                Errno::NOMEM | Errno::MFILE | Errno::NFILE | Errno::FBIG => Reason::OutOfResources,
                _ => Reason::InterfaceUnsuitable,
            }
        }
    }

    fn load(&self, shape: Shape, rules: &Rules, socket_map: &PrivateFd) -> sys::Result<PrivateFd> {
        let mut registry = Registry::lock();
        let (rules, sockets) = (registry.borrow(rules.map())?, registry.borrow(socket_map)?);
        let code = program::assemble(self.0.mac, shape.largest_frame(), rules, sockets);
        registry.adopt(bpf::load_program(&code, self.0.mtu > LARGEST_PLAIN_MTU)?)
    }

    fn attach(&self, program: &PrivateFd, netdev: &Netdev) -> Result<(PrivateFd, Hook), Reason> {
        let attach_at = |hook| {
            await_release(Errno::BUSY, || {
                let mut registry = Registry::lock();
                let link = bpf::attach(registry.borrow(program)?, self.0.index, hook)?;
                Ok((registry.adopt(link)?, hook))
            })
        };
        let attached = attach_at(Hook::Native).or_else(|error| match error {
            Errno::BUSY | Errno::EXIST => Err(error),
            // There the generic hook would see a peer's UDP_SEGMENT batch as one datagram. The
            // native hook makes the peer split it.
            _ if self.0.kind == InterfaceKind::Veth => Err(error),
            _ => attach_at(Hook::Generic),
        });
        attached.map_err(|error| match error {
            Errno::BUSY | Errno::EXIST => {
                let name = &self.0.name;
                match netdev.program_id() {
                    Some(id) => log::info!("{name}: the XDP program with id {id} is in the way"),
                    None => log::info!("{name}: another XDP program is in the way"),
                }
                Reason::ForeignXdpProgram
            }
            _ => self.failed("attach the program")(error),
        })
    }

    fn bind(
        &self,
        receiver: &mut Receiver,
        copy_only: bool,
        socket_map: &PrivateFd,
    ) -> sys::Result<()> {
        receiver
            .socket
            .bind(self.0.index, receiver.queue, copy_only)?;
        receiver.wake_driver();
        let registry = Registry::lock();
        let socket = registry.borrow(&receiver.socket.fd)?.as_raw_fd() as u32;
        // SAFETY: a map of sockets has `u32` keys.
        unsafe { bpf::insert(registry.borrow(socket_map)?, &receiver.queue, socket) }
    }
}

fn open_sockets(
    queues: u32,
    shape: Shape,
    may_be_zero_copy: impl Fn(Shape) -> bool,
    stats: &RingStats,
) -> sys::Result<(Vec<Receiver>, Sender)> {
    let (mut receivers, mut sender) = (Vec::new(), None);
    for queue in 0..queues {
        let mut socket = Socket::open(shape)?;
        let shape = socket.umem.shape;
        socket.may_be_zero_copy = may_be_zero_copy(shape);
        let for_sending = if queue == 0 {
            shape.buffers / SENDING_SHARE
        } else {
            0
        };
        let queues = socket.make_queues(for_sending)?;
        sender.get_or_insert_with(|| {
            let free = shape.addresses(0..for_sending).collect();
            Sender::new(queues.outgoing, queues.sent, free, stats.clone())
        });
        let mut receiver = Receiver {
            socket,
            queue,
            fill: queues.fill,
            received: queues.received,
        };
        receiver.refill(shape.addresses(for_sending..shape.buffers));
        receivers.push(receiver);
    }
    Ok((receivers, sender.ok_or(Errno::INVAL)?))
}

fn watch(receivers: &[Receiver]) -> sys::Result<PrivateFd> {
    let set = PrivateFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
    let registry = Registry::lock();
    for receiver in receivers {
        let (set, socket) = (
            registry.borrow(&set)?,
            registry.borrow(&receiver.socket.fd)?,
        );
        epoll::add(
            set,
            socket,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        )?;
    }
    Ok(set)
}
