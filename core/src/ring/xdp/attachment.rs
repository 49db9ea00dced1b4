//! Our program on a device, for every process. Attaching can bounce the link, so it is done once.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::netdev::Netdev;
use super::rules::RuleMap;
use super::tags::VisibleTags;
use super::uplink::failed;
use super::zero_copy::{self, MOST_QUEUES, Plan, QueueFiles};
use crate::ring::MAX_RULES;
use crate::ring::bpf::xdp_program::{self, Copying, Maps};
use crate::ring::bpf::{self, FileArray, Hook};
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::network::{Interface, InterfaceKind, xdp_program_on};
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{self, Errno, await_condition, lock};

/// As many as a guardian serves.
pub const MOST_SEATS: u32 = 4096;
/// The kernel takes a closed link's program off only after a while.
const DETACH_DELAY: Duration = Duration::from_millis(500);

/// The program and its maps, of which the device knows nothing yet.
pub(super) struct Program {
    code: PrivateFd,
    pub copying: Copying,
    pub rules: RuleMap,
    pub ring_buffers: FileArray,
    /// The [`Token`](super::seat::Token) of each slot.
    pub tokens: FileArray,
    sockets: FileArray,
}

impl Program {
    /// Takes the first of `ways` that the kernel knows.
    pub fn load(ways: &[Copying]) -> sys::Result<Self> {
        let rules = RuleMap::new(MAX_RULES)?;
        let ring_buffers = FileArray::of_ring_buffers(MOST_SEATS as usize)?;
        let sockets = FileArray::of_sockets(MOST_QUEUES)?;
        let tokens = FileArray::of_sockets(MOST_SEATS as usize)?;
        let maps = Maps {
            rules: rules.fd(),
            ring_buffers: &ring_buffers.0,
            sockets: &sockets.0,
            tokens: &tokens.0,
        };
        let (code, copying) = (ways.iter())
            .map(|&way| xdp_program::load_with(&maps, way).map(|code| (code, way)))
            .find(|loaded| !matches!(loaded, Err(Errno::INVAL)))
            .ok_or(Errno::INVAL)??;
        Ok(Self {
            code,
            copying,
            rules,
            ring_buffers,
            tokens,
            sockets,
        })
    }
}

pub(super) const WAYS_TO_COPY: [Copying; 2] = [Copying::ByHelper, Copying::ByLoop];

#[derive(Default)]
pub(super) struct Seating {
    pub taken: BTreeSet<u32>,
    pub has_lent_queues: bool,
}

pub struct Attachment {
    /// First, so that the device restarts once, and not for each queue too.
    pub(super) link: PrivateFd,
    pub(super) program: Program,
    pub(super) hook: Hook,
    /// Bound for as long as we are attached, since binding and unbinding restart a queue.
    pub(super) queues: Arc<[QueueFiles]>,
    tags: Mutex<VisibleTags>,
    pub(super) seating: Mutex<Seating>,
}

impl Attachment {
    /// A guardian's, which may have a thread of its own.
    pub fn new(device: &Interface, wants_queues: bool) -> Result<Self, Obstacle> {
        let mut attachment = Self::for_one_ring(device, wants_queues)?;
        if !attachment.queues.is_empty()
            && let Err(error) = zero_copy::unbind_when_outgrown(&attachment.queues, device.index)
        {
            log::info!("{}: cannot watch zero-copy queues: {error}", device.name);
            attachment.queues = Arc::default();
        }
        Ok(attachment)
    }

    /// It ends with that ring, as when the MTU grows.
    pub(super) fn for_one_ring(device: &Interface, wants_queues: bool) -> Result<Self, Obstacle> {
        let program = Program::load(&WAYS_TO_COPY).map_err(failed(device, "load its program"))?;
        Self::of(program, device, wants_queues)
    }

    pub(super) fn of(
        program: Program,
        device: &Interface,
        wants_queues: bool,
    ) -> Result<Self, Obstacle> {
        // Queues that virtio adds for the program get no socket, and their frames take the ring
        // buffer. They go with the program, and the driver then cannot unbind them.
        let log = |why: &&str| log::info!("{}: {why}", device.name);
        let plan = wants_queues.then(|| Plan::of(device).inspect_err(log));
        let (link, hook) = link(&program.code, device)?;
        let mut tags = VisibleTags::default();
        tags.extend_to(device);
        // A driver in zero-copy mode would bypass the generic hook.
        let queues = match (plan, hook) {
            (Some(Ok(plan)), Hook::Native) => {
                zero_copy::bind_queues(device, &plan, &program.sockets)
            }
            _ => Vec::new(),
        };
        Ok(Self {
            link,
            program,
            hook,
            queues: queues.into(),
            tags: Mutex::new(tags),
            seating: Mutex::default(),
        })
    }

    /// A device can go, and another take its index.
    pub fn is_on(&self, device: &Interface) -> bool {
        bpf::device_of(&self.link) == Ok(device.index)
    }

    /// Whether the program sees every VLAN tag. A bond may have got new ports.
    pub(super) fn reveal_tags(&self, device: &Interface) -> bool {
        lock(&self.tags).extend_to(device)
    }
}

fn link(program: &PrivateFd, device: &Interface) -> Result<(PrivateFd, Hook), Obstacle> {
    let attach_at = |hook| {
        let mut registry = Registry::lock();
        let link = bpf::attach(registry.borrow(program)?, device.index, hook)?;
        Ok((registry.adopt(link)?, hook))
    };
    await_condition(DETACH_DELAY, || xdp_program_on(device).is_none());
    let attached = attach_at(Hook::Native).or_else(|error| match (error, device.kind) {
        (Errno::BUSY | Errno::EXIST, _) => Err(error),
        (_, InterfaceKind::Ethernet) if !may_merge(device) => {
            log_refusal(device, error);
            attach_at(Hook::Generic)
        }
        // On veth, or a virtio device whose offloads are fixed, the generic hook would see a peer's
        // UDP_SEGMENT batch as one datagram. On a bond it would see no VLAN tags.
        _ => Err(error),
    });
    attached.map_err(|error| match error {
        Errno::BUSY | Errno::EXIST => {
            let name = &device.name;
            match xdp_program_on(device) {
                Some(id) => log::info!("{name}: the XDP program with id {id} is in the way"),
                None => log::info!("{name}: another XDP program is in the way"),
            }
            Reason::ForeignXdpProgram.into()
        }
        _ => failed(device, "attach its program")(error),
    })
}

fn may_merge(device: &Interface) -> bool {
    Netdev::open(device.index).map_or(true, |netdev| netdev.may_always_merge())
}

fn log_refusal(device: &Interface, error: Errno) {
    if error != Errno::OPNOTSUPP {
        log::info!(
            "{}: the driver refused the native hook: {error}",
            device.name
        );
    }
}
