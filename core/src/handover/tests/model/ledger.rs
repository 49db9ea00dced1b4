//! What the programs have seen, and the rules that it has to keep.

use std::time::Duration;

use super::driver::{End, Process};
use super::kernel::Received;
use super::world::Step;
use crate::handover::{Holding, Outflow, Unread};
use crate::sys::clock::Moment;

/// No give-back keeps its caller for longer: a freeze, a departure and a hand-over.
const SETTLING_LIMIT: Duration = Duration::from_millis(1600);

#[derive(Clone, Default, Hash)]
pub struct Ledger {
    pub received: [u8; 2],
    pub endings: [Option<Received>; 2],
    /// Something has happened that may cost the connection, though it would not on Linux.
    is_reset_excused: bool,
    is_closing: [bool; 2],
    /// Another reader has needed the ring's bytes on the kernel socket.
    needs_kernel: [bool; 2],
    /// Its writer is gone and a refill may not work, or its reader has kept it for itself.
    is_beyond_refill: [bool; 2],
    settling_since: [Option<Moment>; 2],
    pub violation: Option<&'static str>,
}

impl Ledger {
    fn require(&mut self, holds: bool, rule: &'static str) {
        self.violation = self.violation.or((!holds).then_some(rule));
    }

    /// Called before each step.
    pub fn note(&mut self, step: Step, ends: &[End; 2], side: usize, is_rdma: bool) {
        self.is_reset_excused |= match step {
            Step::GiveBack(unread) => unread >= Unread::Discard,
            // Shared memory outlives its writer, except during a take-back.
            Step::Kill | Step::CloseUnseen => is_rdma || ends[side].is_taking_back(),
            // So does a stop, unless a child has to have a flow that was borrowed after the fork.
            Step::Tick => {
                let is_helpless = |end: &End| end.child.is_some() && end.heir.is_none();
                ends.iter().any(|end| end.process == Process::Stopped)
                    && (is_rdma
                        || ends
                            .iter()
                            .any(|end| is_helpless(end) || end.is_taking_back()))
            }
            Step::Lag => true,
            Step::Overdraw => is_rdma,
            _ => false,
        };
        self.is_closing[side] |= matches!(
            step,
            Step::Close | Step::CloseUnseen | Step::Exit | Step::Kill
        );
        self.needs_kernel[side] |= match step {
            Step::Close | Step::Exit => ends[side].child.is_some(),
            _ => matches!(step, Step::GiveBack(Unread::HandOver) | Step::Join),
        };
        self.is_beyond_refill[side] |= step == Step::GiveBack(Unread::Claim);
        for (reader, writer) in [(0, 1), (1, 0)] {
            let is_awkward = is_rdma
                || ends[writer].child.is_some()
                || ends[reader].is_partner_overdrawn
                || !ends[reader].has_descriptor && ends[reader].heir.is_none();
            self.is_beyond_refill[reader] |= self.is_closing[writer] && is_awkward;
        }
        if matches!(step, Step::Lag | Step::Continue | Step::Join) {
            self.settling_since = [None; 2];
        }
    }

    /// Called after each step.
    pub fn check_move(&mut self, ends: &mut [End; 2], side: usize, is_stopped: bool, now: Moment) {
        let outcome = ends[side].outcome.take();
        let (end, partner) = (&ends[side], &ends[1 - side]);
        match outcome {
            None | Some(Received::Nothing) => {}
            Some(Received::Byte(byte)) => {
                self.require(
                    byte == self.received[side],
                    "bytes arrive once and in order",
                );
                self.received[side] += 1;
            }
            Some(Received::EndOfFile) => {
                self.require(
                    self.received[side] >= partner.accepted,
                    "a clean end follows every byte",
                );
                self.endings[side] = outcome;
            }
            Some(Received::Reset) => {
                // Its reader has closed, or another needs it and nobody can take it back.
                let has_stranded_byte = |side: usize| {
                    self.received[side] < ends[1 - side].sent
                        && (self.is_closing[side]
                            || self.needs_kernel[side] && self.is_beyond_refill[side])
                };
                let has_cause =
                    self.is_reset_excused || has_stranded_byte(0) || has_stranded_byte(1);
                self.require(has_cause, "a reset has a cause");
                self.endings[side] = outcome;
            }
        }
        let has_two_users = end.has_path && end.child == Some(Holding::User);
        self.require(
            !has_two_users || is_stopped || end.kernel.is_reset,
            "one process drives a flow",
        );
        if end.process == Process::Running && !end.is_busy() {
            let waits = end.handover.is_settling() || end.handover.outflow() == Outflow::Held;
            self.require(
                !waits || end.handover.deadline().is_some(),
                "a wait has a deadline",
            );
            let since = waits.then(|| self.settling_since[side].unwrap_or(now));
            self.require(
                now - since.unwrap_or(now) <= SETTLING_LIMIT,
                "a wait is short",
            );
            self.settling_since[side] = since;
        }
    }

    /// Called once nothing more happens, and each program has read all that it can.
    pub fn check_rest(&mut self, ends: &[End; 2]) {
        for side in [0, 1] {
            let (end, partner) = (&ends[side], &ends[1 - side]);
            if end.process == Process::Stopped {
                continue;
            }
            self.require(
                end.work.is_empty() && !end.handover.is_settling(),
                "every call returns",
            );
            let is_reading =
                (end.has_descriptor || end.child.is_some()) && self.endings[side].is_none();
            if is_reading && partner.process != Process::Stopped {
                // After a death during a take-back, the reset comes when the last holder closes.
                let is_reset_due =
                    partner.kernel.resets_on_close && partner.process == Process::Dead;
                self.require(
                    self.received[side] >= partner.accepted || is_reset_due,
                    "a loss comes with a reset",
                );
                let has_ended = partner.kernel.has_sent_fin || partner.kernel.is_reset;
                self.require(!has_ended, "the end of the stream arrives");
                let is_borrowed = |end: &End| end.has_path && !end.handover.is_leaving();
                self.require(
                    !end.has_path || is_borrowed(end) && is_borrowed(partner),
                    "both ends finish a give-back",
                );
            }
        }
    }
}
