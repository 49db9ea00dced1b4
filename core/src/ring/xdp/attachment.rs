//! The part of opening a ring that takes privileges.

use std::os::fd::AsRawFd;

use super::bpf::{self, Hook};
use super::netdev::Netdev;
use super::program;
use super::rules::Rules;
use super::socket::{Socket, await_release};
use super::umem::Shape;
use crate::guardian::QueueFiles;
use crate::proto::ETHERNET_HEADER;
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::network::{Interface, InterfaceKind, xdp_program_on};
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{self, Errno};

/// Past about this, drivers take only a program that copes with frames in several parts.
const LARGEST_PLAIN_MTU: u32 = 3000;

/// Our program on an interface, for as long as this lasts.
pub struct Attachment {
    pub link: PrivateFd,
    pub rules: Rules,
    pub(super) hook: Hook,
}

impl Attachment {
    /// Attaches on behalf of a process that is not trusted. Its sockets are bound already, or it
    /// could bind them to any interface. They copy, or all of the traffic would pass through its
    /// memory.
    pub fn for_another_process(interface: &Interface) -> Result<(Self, Vec<QueueFiles>), Obstacle> {
        // The process's other requests would queue up behind a wait for that program to go.
        if xdp_program_on(interface).is_some() {
            return Err(Reason::ForeignXdpProgram.into());
        }
        let (preparation, opened) = Preparation::new(interface, true)?;
        let (mut sockets, memory): (Vec<_>, Vec<_>) = opened.into_iter().unzip();
        let attachment = preparation.attach(&mut sockets)?;
        let files = |(socket, memory): (Socket, _)| QueueFiles {
            buffer_len: socket.umem.shape.buffer_len as u32,
            socket: socket.fd,
            memory,
        };
        let queues = sockets.into_iter().zip(memory).map(files).collect();
        Ok((attachment, queues))
    }
}

/// Attaching can disturb the link, so all that can fail without it comes first.
pub struct Preparation<'a> {
    interface: &'a Interface,
    rules: Rules,
    socket_map: PrivateFd,
    program: PrivateFd,
}

impl<'a> Preparation<'a> {
    /// Also returns a socket for each receive queue, with the file that holds its buffers.
    pub fn new(
        interface: &'a Interface,
        copy_only: bool,
    ) -> Result<(Self, Vec<(Socket, PrivateFd)>), Obstacle> {
        if ![InterfaceKind::Ethernet, InterfaceKind::Veth].contains(&interface.kind) {
            return Err(Reason::InterfaceUnsuitable.into());
        }
        if !interface.is_running {
            return Err(Obstacle::LinkDown);
        }
        let failed = |step| failed(interface, step);
        let netdev = Netdev::open(interface.index).map_err(failed("open netlink"))?;
        let queues = netdev
            .receive_queues()
            .map_err(failed("count the queues"))?;
        let largest_frame = largest_frame(interface);
        let shape = Shape::wanted(largest_frame, queues as usize);

        let rules = Rules::new().map_err(failed("create the map of rules"))?;
        let socket_map = PrivateFd::open(|| bpf::create_socket_map(queues as usize))
            .map_err(failed("create the map of sockets"))?;
        let program =
            load(interface, shape, &rules, &socket_map).map_err(failed("load the program"))?;
        let open_socket = |queue| {
            let (mut socket, memory) = Socket::open(shape, queue)?;
            socket.may_be_zero_copy = !copy_only
                && interface.kind != InterfaceKind::Veth
                && socket.umem.shape.suits_zero_copy(largest_frame);
            socket.make_queues().map(|()| (socket, memory))
        };
        let sockets = (0..queues).map(open_socket).collect::<sys::Result<_>>();
        let sockets = sockets.map_err(failed("open the sockets"))?;
        let preparation = Self {
            interface,
            rules,
            socket_map,
            program,
        };
        Ok((preparation, sockets))
    }

    pub fn attach<'s>(
        self,
        sockets: impl IntoIterator<Item = &'s mut Socket>,
    ) -> Result<Attachment, Obstacle> {
        let (link, hook) = self.link()?;
        for socket in sockets {
            // A driver in zero-copy mode would bypass the generic hook.
            self.bind(socket, hook == Hook::Generic)
                .map_err(failed(self.interface, "bind a queue"))?;
        }
        Ok(Attachment {
            link,
            rules: self.rules,
            hook,
        })
    }

    fn link(&self) -> Result<(PrivateFd, Hook), Obstacle> {
        let attach_at = |hook| {
            await_release(Errno::BUSY, || {
                let mut registry = Registry::lock();
                let link =
                    bpf::attach(registry.borrow(&self.program)?, self.interface.index, hook)?;
                Ok((registry.adopt(link)?, hook))
            })
        };
        let attached = attach_at(Hook::Native).or_else(|error| match error {
            Errno::BUSY | Errno::EXIST => Err(error),
            // There the generic hook would see a peer's UDP_SEGMENT batch as one datagram. The
            // native hook makes the peer split it.
            _ if self.interface.kind == InterfaceKind::Veth => Err(error),
            _ => attach_at(Hook::Generic),
        });
        attached.map_err(|error| match error {
            Errno::BUSY | Errno::EXIST => {
                let name = &self.interface.name;
                match xdp_program_on(self.interface) {
                    Some(id) => log::info!("{name}: the XDP program with id {id} is in the way"),
                    None => log::info!("{name}: another XDP program is in the way"),
                }
                Reason::ForeignXdpProgram.into()
            }
            _ => failed(self.interface, "attach the program")(error),
        })
    }

    fn bind(&self, socket: &mut Socket, copy_only: bool) -> sys::Result<()> {
        socket.bind(self.interface.index, copy_only)?;
        let registry = Registry::lock();
        let number = registry.borrow(&socket.fd)?.as_raw_fd() as u32;
        // SAFETY: a map of sockets has `u32` keys.
        unsafe { bpf::insert(registry.borrow(&self.socket_map)?, &socket.queue, number) }
    }
}

fn load(
    interface: &Interface,
    shape: Shape,
    rules: &Rules,
    socket_map: &PrivateFd,
) -> sys::Result<PrivateFd> {
    let mut registry = Registry::lock();
    let (rules, sockets) = (registry.borrow(rules.map())?, registry.borrow(socket_map)?);
    let code = program::assemble(interface.mac, shape.largest_frame(), rules, sockets);
    registry.adopt(bpf::load_program(&code, interface.mtu > LARGEST_PLAIN_MTU)?)
}

pub fn largest_frame(interface: &Interface) -> usize {
    ETHERNET_HEADER + interface.mtu as usize
}

pub fn failed(interface: &Interface, step: &'static str) -> impl Fn(Errno) -> Obstacle {
    move |error| {
        log::info!("{}: AF_XDP cannot {step}: {error}", interface.name);
        match error {
            Errno::PERM | Errno::ACCESS => Obstacle::NoPrivilege,
            Errno::NOBUFS => Obstacle::MemlockLimit,
            Errno::BUSY => Reason::QueueBusy.into(),
            Errno::NETDOWN => Obstacle::LinkDown,
            Errno::NODEV | Errno::NXIO => Reason::DeviceFailed.into(),
            Errno::NOMEM | Errno::MFILE | Errno::NFILE | Errno::FBIG => {
                Reason::OutOfResources.into()
            }
            _ => Reason::InterfaceUnsuitable.into(),
        }
    }
}
