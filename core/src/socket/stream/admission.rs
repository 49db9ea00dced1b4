//! A stream's standing with the host's rules.

use std::time::Duration;

use super::keepalive::{NEEDED_SILENCE, PROBE_GAP, Probe, time_to_mend};
use crate::handover::{Carried, Doubt, Proof, Refusal, RingKind, Sight};
use crate::host::{self, NOT_ADMITTED, PROOF_BEGUN, Rules};
use crate::stats::Reason;
use crate::sys::Result;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;

const SHORTEST_MENDING_GAP: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Whereabouts {
    ThisNamespace,
    /// In this namespace, by way of NAT.
    Redirected,
    OtherNamespace,
}

pub(super) struct Admission {
    generation: u64,
    /// [`host::changes`], at its last check.
    pub changes: u64,
    pub proof: Proof,
    /// Where all its rules are, if that is one place.
    namespace: Option<u64>,
    /// Once it has had one on the local ring.
    pub partner: Option<Whereabouts>,
    /// When the kernel socket of a flow with a partner last heard from its peer, at the latest.
    heard: Moment,
    probe: Option<Probe>,
    /// Its last attempt has ended for want of a proof.
    pub is_refused: bool,
}

fn carried(kernel: KernelSocket) -> Result<Carried> {
    let (written, info) = (kernel.total_written()?, kernel.tcp_info()?);
    Ok(Carried {
        written,
        acknowledged: info.bytes_acked,
        received: info.bytes_received,
        window: kernel.memory()?.receive_buffer.into(),
        rtt: Duration::from_micros(info.rtt.into()),
    })
}

impl Admission {
    /// For a connection that the kernel is about to open.
    pub fn new() -> Self {
        Self {
            generation: host::generation(),
            changes: host::changes(),
            proof: Proof::Assumed,
            namespace: None,
            partner: None,
            heard: Moment::default(),
            probe: None,
            is_refused: false,
        }
    }

    pub fn is_outdated(&self) -> bool {
        self.generation != host::generation()
    }

    /// Fails until the kernel has carried the connection both ways under the present rules. With a
    /// partner the handshake will do, since bytes that a rule stops hold the ring's back.
    pub fn check(&mut self, kernel: KernelSocket, ring: RingKind) -> Result<Rules, Refusal> {
        self.namespace = kernel
            .namespace()
            .filter(|_| self.partner != Some(Whereabouts::OtherNamespace));
        self.changes = host::changes();
        let rules = host::rules(self.namespace);
        let is_new = std::mem::replace(&mut self.generation, rules.generation) != rules.generation;
        if rules.sight != Sight::Open
            && (is_new || ring == RingKind::Nic && self.proof == Proof::Assumed)
        {
            self.proof.call_in_doubt(Doubt::Rules);
        }
        self.heard = Moment::now();
        // A rule that nobody is told of may have come during a silence. A partner's flow is probed.
        let is_silent = || {
            kernel
                .tcp_info()
                .is_ok_and(|it| it.silence() >= NEEDED_SILENCE)
        };
        if rules.sight == Sight::Unseen && ring == RingKind::Nic && is_silent() {
            self.proof.call_in_doubt(Doubt::Rules);
        }
        let is_first_look = matches!(self.proof, Proof::Doubted(_));
        match self.proof.doubt() {
            None => Ok(rules),
            Some(_) if carried(kernel).is_ok_and(|counts| self.proof.look(counts, self.heard)) => {
                Ok(rules)
            }
            Some(Doubt::Silence) => Err(Reason::Idle.into()),
            Some(Doubt::Rules) if is_first_look => Err(PROOF_BEGUN),
            Some(Doubt::Rules) => Err(NOT_ADMITTED),
            Some(Doubt::Path) => Err(Reason::PathTrouble.into()),
        }
    }

    /// Whether a flow with a partner has to be probed: once if it is watched, and otherwise for good.
    pub fn is_probe_due(&self, now: Moment) -> bool {
        now >= self.heard + NEEDED_SILENCE
            && match host::sight(self.namespace) {
                Sight::Open => false,
                Sight::Filtered => self.proof == Proof::Assumed,
                Sight::Unseen => true,
            }
    }

    /// Sends a probe or looks for its answer. Says whether segments pass, once that is known.
    pub fn probe(&mut self, kernel: KernelSocket, now: Moment) -> Option<bool> {
        let Some(probe) = &self.probe else {
            let Ok(info) = kernel.tcp_info() else {
                return Some(false);
            };
            if info.silence() < NEEDED_SILENCE || !info.is_established() {
                return Some(true);
            }
            self.probe = Probe::send(kernel, &info).ok();
            return self.probe.is_none().then_some(false);
        };
        let passes = probe.verdict(kernel)?;
        self.end_probe(kernel);
        match passes {
            true => (self.proof, self.heard) = (Proof::Shown, now),
            false => self.proof.call_in_doubt(Doubt::Rules),
        }
        Some(passes)
    }

    /// After a lost probe, sends others until one is answered. Returns when to go on.
    pub fn mend(&mut self, kernel: KernelSocket, now: Moment) -> Option<Duration> {
        let info = kernel.tcp_info().ok()?;
        if self.probe.is_none() {
            time_to_mend(kernel, &info)?;
        }
        if self.probe(kernel, now).is_none() {
            return Some(PROBE_GAP);
        }
        let left = time_to_mend(kernel, &kernel.tcp_info().ok()?)?;
        Some((info.silence().min(left) / 2).max(SHORTEST_MENDING_GAP))
    }

    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    pub fn end_probe(&mut self, kernel: KernelSocket) {
        if let Some(probe) = self.probe.take() {
            probe.end(kernel);
        }
    }

    /// In a forked child, which has watched nothing and whose parent ends any probe.
    pub fn inherit(&mut self) {
        self.probe = None;
        if self.proof == Proof::Shown {
            self.proof = Proof::Assumed;
        }
    }
}
