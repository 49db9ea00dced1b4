//! The seats on XDP programs, and the steering rules, that the guardian holds for one process.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use sockaccel_core::config::MOST_RINGS_PER_INTERFACE;
use sockaccel_core::guardian::message::{Answer, Failure};
use sockaccel_core::guardian::{NO_PRIVILEGE, Tuple};
use sockaccel_core::handover::Refusal;
use sockaccel_core::proto::{FlowKey, Protocol};
use sockaccel_core::ring::nic::Obstacle;
use sockaccel_core::ring::verbs::{ForeignRules, PairName};
use sockaccel_core::ring::xdp::{Seat, Token, Uplink};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::{self, Errno, network};
use zerocopy::FromBytes;

use super::attachments::Attachments;
use super::grant::Grant;

/// The index of an interface, and the process's number for one of its rings there.
pub type Place = (u32, u16);

enum Ring {
    Xdp { seat: Seat, queues_taken: usize },
    Verbs(Box<ForeignRules>),
}

impl Ring {
    fn install(&mut self, tuple: Tuple) -> sys::Result<()> {
        match self {
            Self::Xdp { seat, .. } => seat.rules.install(&key_of(tuple)),
            Self::Verbs(rules) => rules.install(&key_of(tuple)),
        }
    }

    fn remove(&mut self, tuple: Tuple) -> sys::Result<()> {
        match self {
            Self::Xdp { seat, .. } => seat.rules.remove(&key_of(tuple)),
            Self::Verbs(rules) => rules.remove(&key_of(tuple)),
        }
    }
}

fn key_of(tuple: Tuple) -> FlowKey {
    let [local, peer] = tuple.ends();
    FlowKey::connected(Protocol::Tcp, local, peer)
}

#[derive(Default)]
pub struct Rings {
    open: HashMap<Place, Ring>,
}

impl Rings {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has(&self, place: Place) -> bool {
        self.open.contains_key(&place)
    }

    fn get(&mut self, place: Place) -> sys::Result<&mut Ring> {
        self.open.get_mut(&place).ok_or(Errno::PERM)
    }

    fn make_room(&mut self, place: Place) -> Result<(), Refusal> {
        self.open.remove(&place);
        let others = self.open.keys().filter(|other| other.0 == place.0);
        match others.count() < MOST_RINGS_PER_INTERFACE.into() {
            true => Ok(()),
            false => Err(Reason::OutOfResources.into()),
        }
    }

    /// A process that has shown its privilege has a token as its `means`. Any other needs a grant.
    pub fn open(
        &mut self,
        attachments: &Attachments,
        place: Place,
        means: Result<&Token, &Grant>,
        wants_queues: bool,
    ) -> Result<Answer, Refusal> {
        let interface = network::interface(place.0).ok().filter(|interface| {
            means
                .err()
                .is_none_or(|grant| grant.allows(&interface.name))
        });
        let interface = interface.ok_or(NO_PRIVILEGE)?;
        self.make_room(place)?;
        let take_seat = |uplink: Uplink| {
            let binds_queues = means.is_ok() && wants_queues && uplink.vlan == 0;
            let attachment = attachments.on(&uplink.device, binds_queues)?;
            Seat::take(attachment, (&interface, &uplink), means.ok(), wants_queues)
        };
        let (seat, access) =
            (Uplink::of(&interface).and_then(take_seat)).map_err(Obstacle::refusal)?;
        let queues_taken = 0;
        self.open.insert(place, Ring::Xdp { seat, queues_taken });
        Ok(access.into())
    }

    /// Any interface will do: the process has made the queue pair by its own privilege.
    pub fn import(&mut self, place: Place, commands: OwnedFd, name: &[u8]) -> Result<(), Failure> {
        let name = PairName::read_from_bytes(name).map_err(|_| Errno::PROTO)?;
        self.make_room(place)?;
        let rules = ForeignRules::import(commands, name, &network::interface(place.0)?);
        let rules = rules.map_err(Obstacle::refusal)?;
        self.open.insert(place, Ring::Verbs(Box::new(rules)));
        Ok(())
    }

    pub fn take_queue(&mut self, place: Place) -> sys::Result<Answer> {
        let Ring::Xdp { seat, queues_taken } = self.get(place)? else {
            return Err(Errno::PERM);
        };
        let files = seat.queue(*queues_taken)?;
        *queues_taken += 1;
        Ok(Answer { value: 0, files })
    }

    pub fn close(&mut self, place: Place) -> sys::Result<()> {
        self.open.remove(&place).map(drop).ok_or(Errno::PERM)
    }

    pub fn install(&mut self, place: Place, tuple: Tuple) -> Result<(), Failure> {
        let installed = self.get(place)?.install(tuple);
        installed.map_err(|_| Reason::RuleRefused.into())
    }

    pub fn remove(&mut self, place: Place, tuple: Tuple) -> sys::Result<()> {
        self.get(place)?.remove(tuple)
    }

    /// Has the frames of a dead process's flows reach the kernel. Giving its seats up takes longer.
    pub fn remove_all_rules(&mut self) {
        self.open.retain(|_, ring| match ring {
            Ring::Xdp { seat, .. } => {
                seat.rules.remove_all();
                true
            }
            Ring::Verbs(_) => false,
        });
    }

    /// The tuple may soon be another process's.
    pub fn remove_everywhere(&mut self, tuple: Tuple) {
        for ring in self.open.values_mut() {
            let _ = ring.remove(tuple);
        }
    }
}
