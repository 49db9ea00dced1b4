//! One process's place on an interface.

use std::sync::Arc;

use rustix::net::{AddressFamily, SocketType, sockopt};

use super::attachment::{Attachment, MOST_SEATS};
use super::packet_socket;
use super::rules::Rules;
use super::uplink::{Uplink, failed};
use super::zero_copy::QueueFiles;
use crate::guardian::message::Answer;
use crate::ring::bpf::layout::RING_BUFFER_BYTES;
use crate::ring::bpf::xdp_program::Copying;
use crate::ring::bpf::{self, Hook};
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::network::{Interface, InterfaceKind};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno, lock};

#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub slot: u16,
    /// How many AF_XDP queues it has.
    pub queues: u8,
    pub hook: Hook,
    copying: Copying,
}

impl Terms {
    pub fn longest_frame(self) -> usize {
        self.copying.longest_frame()
    }

    fn encode(self) -> u32 {
        let [low, high] = self.slot.to_le_bytes();
        let flags = u8::from(self.hook == Hook::Native) | (self.copying as u8) << 1;
        u32::from_le_bytes([low, high, self.queues, flags])
    }

    fn decode(word: u32) -> Self {
        let [low, high, queues, flags] = word.to_le_bytes();
        let [hook, copying] = [flags & 1, flags >> 1 & 1].map(usize::from);
        Self {
            slot: u16::from_le_bytes([low, high]),
            queues,
            hook: [Hook::Generic, Hook::Native][hook],
            copying: [Copying::ByHelper, Copying::ByLoop][copying],
        }
    }
}

/// An AF_XDP socket that only a privileged process holds, and that is never bound. The kernel takes it
/// out of the program's map as the process dies, which ends its UDP rules before anyone can notice.
pub struct Token(pub PrivateFd);

impl Token {
    pub(super) fn new() -> sys::Result<Self> {
        let socket = PrivateFd::socket(AddressFamily::XDP, SocketType::RAW, None)?;
        // Older kernels' maps take none without.
        socket.with(|fd| sockopt::set_xdp_rx_ring_size(fd, 1))?;
        Ok(Self(socket))
    }
}

/// What the process gets.
pub struct Access {
    pub(super) terms: Terms,
    /// It keeps a dead guardian's rules in force while the flows are given back.
    pub(super) link: PrivateFd,
    pub(super) ring_buffer: PrivateFd,
    pub(super) sender: PrivateFd,
    /// A process on trust has the guardian make its rules.
    pub(super) rules: Option<PrivateFd>,
}

impl From<Access> for Answer {
    fn from(access: Access) -> Self {
        let files = [access.link, access.ring_buffer, access.sender];
        Self {
            value: access.terms.encode(),
            files: files.into_iter().chain(access.rules).collect(),
        }
    }
}

impl TryFrom<Answer> for Access {
    type Error = Errno;

    fn try_from(answer: Answer) -> sys::Result<Self> {
        let mut files = answer.files.into_iter();
        // The kernel leaves out descriptors for which there is no room.
        let mut file = || files.next().ok_or(Errno::MFILE);
        Ok(Self {
            terms: Terms::decode(answer.value),
            link: file()?,
            ring_buffer: file()?,
            sender: file()?,
            rules: file().ok(),
        })
    }
}

/// Dropping it removes the process's rules, and waits for an RCU grace period or two.
pub struct Seat {
    pub rules: Rules,
    slot: Slot,
    /// The last close of it waits, and an exiting process should not.
    sender: PrivateFd,
}

struct Slot {
    attachment: Arc<Attachment>,
    terms: Terms,
}

impl Slot {
    fn take(attachment: Arc<Attachment>, wants_queues: bool) -> Option<Self> {
        let mut seating = lock(&attachment.seating);
        let slot = (0..MOST_SEATS).find(|&slot| seating.taken.insert(slot))?;
        let has_queues = wants_queues && !std::mem::replace(&mut seating.has_lent_queues, true);
        drop(seating);
        let terms = Terms {
            slot: slot as u16,
            queues: attachment.queues.len() as u8 * u8::from(has_queues),
            hook: attachment.hook,
            copying: attachment.program.copying,
        };
        Some(Self { attachment, terms })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let slot = self.terms.slot.into();
        let _ = self.attachment.program.ring_buffers.set(slot, None);
        let mut seating = lock(&self.attachment.seating);
        seating.taken.remove(&slot);
        seating.has_lent_queues &= self.terms.queues == 0;
    }
}

impl Seat {
    /// Only a privileged process has a `token`, and gets the map of rules, or queues, through whose memory
    /// all of the interface's traffic passes.
    pub fn take(
        attachment: Arc<Attachment>,
        (interface, uplink): (&Interface, &Uplink),
        token: Option<&Token>,
        wants_queues: bool,
    ) -> Result<(Self, Access), Obstacle> {
        if !attachment.reveal_tags(&uplink.device) && uplink.vlan != 0 {
            log::info!("{}: its device always strips VLAN tags", interface.name);
            return Err(Reason::InterfaceUnsuitable.into());
        }
        let gets_queues =
            token.is_some() && wants_queues && interface.kind == InterfaceKind::Ethernet;
        let slot = Slot::take(attachment, gets_queues).ok_or(Reason::OutOfResources)?;
        Self::furnish(slot, interface, uplink, token)
            .map_err(failed(interface, "make its ring buffer and socket"))
    }

    fn furnish(
        slot: Slot,
        interface: &Interface,
        uplink: &Uplink,
        token: Option<&Token>,
    ) -> sys::Result<(Self, Access)> {
        let (Attachment { link, program, .. }, terms) = (&*slot.attachment, slot.terms);
        let map = || program.rules.fd().try_clone();
        let access = Access {
            terms,
            link: link.try_clone()?,
            ring_buffer: bpf::create_ring_buffer(RING_BUFFER_BYTES)?,
            sender: packet_socket::open(interface.index)?,
            rules: token.map(|_| map()).transpose()?,
        };
        (program.ring_buffers).set(terms.slot.into(), Some(&access.ring_buffer))?;
        (program.tokens).set(terms.slot.into(), token.map(|token| &token.0))?;
        let seat = Self {
            rules: Rules::new(map()?, terms, interface, uplink)?,
            sender: access.sender.try_clone()?,
            slot,
        };
        Ok((seat, access))
    }

    /// The socket and the memory of one of its AF_XDP queues.
    pub fn queue(&self, index: usize) -> sys::Result<Vec<PrivateFd>> {
        let queues = &self.slot.attachment.queues[..self.slot.terms.queues.into()];
        let QueueFiles { socket, memory } = queues.get(index).ok_or(Errno::PERM)?;
        Ok(vec![socket.try_clone()?, memory.try_clone()?])
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.rules.remove_all();
        self.sender.close_unlocked();
    }
}
