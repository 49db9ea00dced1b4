//! A connection within one host, before its first handshake: it looks for a cheaper way to pair.

use std::sync::Mutex;
use std::task::Poll;

use super::attempt::{Origin, check_use, established_key};
use super::take_back;
use crate::config;
use crate::handover::RingKind;
use crate::handover::port_history::{BUSY, OFFER_COST, PortHistory};
use crate::ring::local::meetings::{self, PortRole};
use crate::ring::local::{Candidate, LocalChannel, Offer, Offers};
use crate::socket::base::Base;
use crate::stats::SocketCounter::{KernelReceives, KernelSends, RingReceives, RingSends};
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

const MOST_HISTORIES: usize = 64;
/// The calls between two looks, once the first few have found nothing.
const GAP: u32 = 4;
/// How many of the client's calls an offer gets before a handshake may take its place.
const PATIENCE: u32 = 8;

/// The most recently made last.
static HISTORIES: PerProcess<Mutex<Vec<(PortRole, PortHistory)>>> = PerProcess::new();

fn with_history<T>(service: PortRole, work: impl FnOnce(&mut PortHistory) -> T) -> T {
    let mut histories = lock(HISTORIES.get());
    let index = histories.iter().position(|(known, _)| *known == service);
    let index = index.unwrap_or_else(|| {
        (histories.len() == MOST_HISTORIES).then(|| histories.remove(0));
        histories.push((service, PortHistory::default()));
        histories.len() - 1
    });
    work(&mut histories[index].1)
}

#[derive(Default)]
enum Stage {
    #[default]
    Looking,
    /// With the number of calls at which they were made.
    Offering(Offers, u32),
    /// An offer has failed.
    Waiting,
    /// It has begun a handshake, or paired.
    Over,
}

#[expect(clippy::large_enum_variant, reason = "it is only returned")]
pub(super) enum Look {
    /// With the number of calls until the next.
    NotYet(u32),
    Paired(LocalChannel),
    Handshake,
}

pub(super) struct Approach {
    pub service: PortRole,
    client_port: u16,
    /// Those before the next look.
    calls: u32,
    is_counted_as_busy: bool,
    stage: Stage,
}

impl Approach {
    /// For a new connection. Gives `None` if its peer may be elsewhere, or the settings say when to pair.
    pub fn new(base: &Base, origin: Origin) -> Option<Self> {
        let (local, peer, config) = (base.local()?, base.peer()?, config::current());
        let is_here = peer.ip().to_canonical().is_loopback() || peer.ip() == local.ip();
        let is_client = origin == Origin::Connected;
        let (client, server) = if is_client {
            (local, peer)
        } else {
            (peer, local)
        };
        (is_here && config.local && config.follows_port_history && !base.wishes.is_eager).then(
            || Self {
                service: PortRole {
                    port: server.port(),
                    is_client,
                },
                client_port: client.port(),
                calls: if meetings::has_met_any() { 0 } else { BUSY },
                is_counted_as_busy: false,
                stage: Stage::Looking,
            },
        )
    }

    pub fn calls_before_first_look(&self) -> u32 {
        self.calls
    }

    pub fn is_port_busy(&self) -> bool {
        with_history(self.service, |history| history.is_busy())
    }

    pub fn has_offers(&self) -> bool {
        matches!(self.stage, Stage::Offering(..))
    }

    pub fn withdraw_offers(&mut self) {
        if self.has_offers() {
            self.stage = Stage::Waiting;
        }
    }

    /// Called when the flow is refused just as it has paired. The next connection would waste the
    /// partner's work in the same way.
    pub fn note_refusal(&self) {
        meetings::forget(self.service);
    }

    /// The kernel has carried so many `bytes`.
    pub fn look(&mut self, base: &mut Base, bytes: u64) -> Look {
        if matches!(self.stage, Stage::Over) {
            return Look::Handshake;
        }
        if self.calls >= BUSY && !std::mem::replace(&mut self.is_counted_as_busy, true) {
            with_history(self.service, |history| history.note_busy(Moment::now()));
        }
        if let Some(channel) = self.try_offers(base) {
            with_history(self.service, PortHistory::note_join);
            self.stage = Stage::Over;
            return Look::Paired(channel);
        }
        if self.begin_handshake(bytes) {
            self.stage = Stage::Over;
            return Look::Handshake;
        }
        let since = match self.stage {
            Stage::Offering(_, since) => since,
            _ => 0,
        };
        let gap = match self.calls - since {
            _ if !meetings::has_met_any() => BUSY,
            ..GAP => 1,
            _ => GAP,
        };
        self.calls += gap;
        Look::NotYet(gap - 1)
    }

    fn begin_handshake(&self, bytes: u64) -> bool {
        let begin = |history: &mut PortHistory| {
            history.begin_handshake(self.calls, bytes, self.client_port)
        };
        match self.stage {
            Stage::Offering(_, since) if self.calls < since + PATIENCE => false,
            _ => self.calls >= BUSY && with_history(self.service, begin),
        }
    }

    fn try_offers(&mut self, base: &mut Base) -> Option<LocalChannel> {
        match &self.stage {
            Stage::Looking if !meetings::has_met_any() => None,
            Stage::Looking if self.service.is_client => {
                let is_due = self.calls >= OFFER_COST
                    || with_history(self.service, |history| history.expects_long());
                let offers = is_due.then(|| Offers::make(self.service, || candidate(base)))??;
                self.stage = Stage::Offering(offers, self.calls);
                None
            }
            Stage::Looking => {
                let offer = Offer::find(self.service, self.client_port)?;
                check_use(base, RingKind::Local).ok()?;
                self.stage = Stage::Waiting;
                offer.accept(&candidate(base)?)
            }
            Stage::Offering(offers, _) => {
                let Poll::Ready(channel) = offers.answer(base.kernel()) else {
                    return None;
                };
                self.stage = Stage::Waiting;
                if channel.is_some() && check_use(base, RingKind::Local).is_err() {
                    self.note_refusal();
                    return None;
                }
                channel
            }
            Stage::Waiting | Stage::Over => None,
        }
    }

    /// Called as the socket is closed. Only a client has any use for the forecast.
    pub fn note_end(&self, base: &Base) {
        if self.service.is_client
            && (self.is_counted_as_busy || meetings::has_met_any())
            && let Some(stats) = &base.status.stats
        {
            let counts = [KernelReceives, KernelSends, RingReceives, RingSends];
            let calls = counts.map(|it| stats.get(it).min(u16::MAX.into()) as u32);
            with_history(self.service, |history| history.note_end(calls.iter().sum()));
        }
    }
}

fn candidate(base: &mut Base) -> Option<Candidate> {
    Some(Candidate {
        socket: base.kernel(),
        key: established_key(base).ok()?,
        capacity: take_back::safe_capacity(base.kernel()).ok()?,
        owner: base.sink(),
    })
}
