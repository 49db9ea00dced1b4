//! The privileged questions about one flow, for whichever process may ask the kernel.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::guardian::{NO_PRIVILEGE, Tuple};
use crate::handover::{Refusal, Retry};
use crate::proto::Protocol;
use crate::stats::Reason;
use crate::sys::Errno;
use crate::sys::clock::Moment;
use crate::sys::filters::conntrack::{self, Tracking};
use crate::sys::filters::ipsec;
use crate::sys::network::{self, Route, Staleness, Tap, Tapped};

pub const NOT_ADMITTED: Refusal = Refusal::new(Reason::NotAdmitted, Retry::Later);
/// What the kernel carries from now on will decide. After a long back-off, the tap of a flow that
/// makes few calls would have been closed before each next look.
pub const PROOF_BEGUN: Refusal = Refusal::new(Reason::NotAdmitted, Retry::Soon);
pub const RULES_CHANGED: Refusal = Refusal::new(Reason::RulesChanged, Retry::Later);
const UNKEPT: Refusal = Refusal::new(Reason::Tracked, Retry::MuchLater);
const REWRITTEN: Refusal = Refusal::new(Reason::Translated, Retry::MuchLater);

/// A tap slows the interface's other traffic a little, and takes milliseconds to close.
const TAP_IDLE_LIMIT: Duration = Duration::from_secs(5);
/// More than a tap's buffer holds.
const MOST_PACKETS: usize = 4096;
const MOST_SEEN: usize = 16_384;

/// What a ring would put in a flow's headers, and a rule can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Marks {
    pub ttl: u8,
    pub tos: u8,
    /// A neighbour's MAC address, or zeros. A rule's mark can lead to another gateway.
    pub next_hop: [u8; 6],
}

impl Marks {
    pub fn new(ttl: u8, tos: u8, route: &Route) -> Self {
        let found = network::neighbour(route.interface, route.next_hop, Staleness::Accepted);
        let next_hop = unless_group(found.ok().flatten().unwrap_or_default());
        Self { ttl, tos, next_hop }
    }

    fn of(
        Tapped {
            next_hop,
            packet: header,
        }: &Tapped,
    ) -> Self {
        let (ttl, tos) = match header[0] >> 4 {
            4 => (header[8], header[1]),
            _ => (header[7], header[0] << 4 | header[1] >> 4),
        };
        let next_hop = unless_group(*next_hop);
        Self { ttl, tos, next_hop }
    }

    /// TCP sets the ECN bits by itself.
    fn agree(self, other: Self, protocol: u8) -> bool {
        let ignored = if protocol == Protocol::Tcp as u8 {
            0b11
        } else {
            0
        };
        (self.ttl, self.next_hop) == (other.ttl, other.next_hop)
            && (self.tos ^ other.tos) & !ignored == 0
    }
}

fn unless_group(mac: [u8; 6]) -> [u8; 6] {
    if mac[0] & 1 == 0 { mac } else { [0; 6] }
}

/// The flows that are expected to leave one interface, and those that have.
struct EgressTap {
    tap: Tap,
    /// The oldest first.
    expected: VecDeque<(Tuple, Marks)>,
    /// Whether any of a flow's packets had those marks. It may send with others too.
    seen: FxHashMap<(Tuple, Marks), bool>,
    last_asked: Moment,
}

impl EgressTap {
    /// Gives `None` once it has seen the flow leave with those marks.
    fn objection(&mut self, tuple: Tuple, marks: Marks) -> Result<Option<Refusal>, Errno> {
        let before = self.expected.len();
        self.last_asked = Moment::now();
        if self.seen.len() >= MOST_SEEN {
            self.seen.clear();
        }
        for tapped in (0..MOST_PACKETS).map_while(|_| self.tap.next()) {
            let (sender, actual) = (Tuple::sending(&tapped.packet), Marks::of(&tapped));
            self.expected.retain(|&(tuple, marks)| {
                if sender != Some(tuple) {
                    return true;
                }
                let agree = actual.agree(marks, tuple.protocol());
                self.seen.insert((tuple, marks), agree);
                !agree
            });
        }
        let seen = self.seen.remove(&(tuple, marks));
        if seen.is_some() {
            self.expected.retain(|&it| it != (tuple, marks));
        }
        let is_new = seen.is_none() && !self.expected.contains(&(tuple, marks));
        if is_new {
            self.expected
                .drain(..(self.expected.len() + 1).saturating_sub(Tap::MOST_SELECTED));
            self.expected.push_back((tuple, marks));
        }
        if is_new || self.expected.len() != before {
            self.tap.select(&Vec::from_iter(
                self.expected.iter().map(|(it, _)| it.ports()),
            ))?;
        }
        Ok(match seen {
            Some(agree) => (!agree).then_some(REWRITTEN),
            None => Some(if is_new { PROOF_BEGUN } else { NOT_ADMITTED }),
        })
    }
}

/// Its findings hold for one generation of the rules.
#[derive(Default)]
pub struct Examiner {
    witnesses: FxHashMap<u32, EgressTap>,
    /// Flows that have been looked for in the other conntrack zones, in vain.
    zoneless: FxHashSet<Tuple>,
}

impl Examiner {
    /// Fails until the kernel has sent a packet of the flow out of `interface`, after an earlier call.
    /// So no rule has dropped, rewritten, wrapped or rerouted it. It takes CAP_NET_RAW.
    pub fn check_departure(
        &mut self,
        tuple: Tuple,
        interface: u32,
        marks: Marks,
    ) -> Result<(), Refusal> {
        let mut ask = || {
            let witness = match self.witnesses.entry(interface) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(EgressTap {
                    tap: Tap::open(interface)?,
                    expected: VecDeque::new(),
                    seen: FxHashMap::default(),
                    last_asked: Moment::now(),
                }),
            };
            witness.objection(tuple, marks)
        };
        match ask() {
            Ok(objection) => objection.map_or(Ok(()), Err),
            Err(Errno::PERM | Errno::ACCESS) => Err(NO_PRIVILEGE),
            Err(_) => {
                self.witnesses.remove(&interface);
                Err(Reason::OutOfResources.into())
            }
        }
    }

    /// Forgets what it has seen so far.
    pub fn start_over(&mut self) {
        self.zoneless.clear();
        for witness in self.witnesses.values_mut() {
            witness.expected.clear();
            witness.seen.clear();
        }
    }

    /// Takes out the taps that nobody has needed lately, or all. Call the result with no lock held.
    pub fn close_taps(&mut self, only_idle: bool) -> impl FnOnce() + use<> {
        let is_over = |_: &u32, witness: &mut EgressTap| {
            !only_idle || witness.last_asked.elapsed() > TAP_IDLE_LIMIT
        };
        let closing = Vec::from_iter(self.witnesses.extract_if(is_over));
        || {
            closing
                .into_iter()
                .for_each(|(_, witness)| witness.tap.close())
        }
    }

    /// Fails if IPsec has a say in the flow. It takes CAP_NET_ADMIN.
    pub fn check_policies(tuple: Tuple) -> Result<(), Refusal> {
        match ipsec::concerns(tuple.protocol(), tuple.ends()) {
            Ok(false) => Ok(()),
            Ok(true) => Err(Refusal::new(Reason::Encapsulated, Retry::MuchLater)),
            Err(_) => Err(Reason::OutOfResources.into()),
        }
    }

    /// Renews the flow's tracking entry, and gives it if there is one. It takes CAP_NET_ADMIN.
    pub fn keep(tuple: Tuple) -> Result<Option<conntrack::Entry>, Refusal> {
        match conntrack::keep(tuple.protocol(), tuple.ends()) {
            Ok(Tracking::Untracked) => Ok(None),
            Ok(Tracking::Kept(entry)) => Ok(Some(entry)),
            Ok(Tracking::Translated) => Err(Refusal::new(Reason::Translated, Retry::NextRing)),
            Err(error) => Err(failure_to_keep(error)),
        }
    }

    /// For a flow that [`Self::keep`] has found no entry of. It takes milliseconds, so it comes last.
    pub fn check_zones(&mut self, tuple: Tuple) -> Result<(), Refusal> {
        let search = || conntrack::is_in_another_zone(tuple.protocol(), tuple.ends());
        if !self.zoneless.contains(&tuple) && search().map_err(failure_to_keep)? {
            return Err(UNKEPT);
        }
        if self.zoneless.len() >= MOST_SEEN {
            self.zoneless.clear();
        }
        self.zoneless.insert(tuple);
        Ok(())
    }
}

fn failure_to_keep(error: Errno) -> Refusal {
    match error {
        Errno::MFILE | Errno::NFILE | Errno::NOMEM => Reason::OutOfResources.into(),
        _ => UNKEPT,
    }
}
