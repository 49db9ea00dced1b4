//! Whether the kernel or our engine has a connection of a NIC ring, and the moves between them.

use std::mem;
use std::sync::Arc;
use std::task::Poll;

use super::meter::Meter;
use super::parked::Parked;
use super::take_back::{self, DeathResets};
use super::transit::{self, Job, NicLink, Parking, Unparked, established};
use crate::fd::{Direction, EachWay};
use crate::guardian::{self, GuardedSocket};
use crate::handover::{Count, Event, Refusal, Retry, TookBack};
use crate::ring::nic::ConnectionRule;
use crate::shm::ledger::{self, Phase};
use crate::socket::base::Base;
use crate::socket::options;
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{READABLE, WRITABLE};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{self, Errno};

const UNSEEN_BYTES: Refusal = Refusal::new(Reason::UnseenBytes, Retry::Never);

#[expect(
    clippy::large_enum_variant,
    reason = "the large one is the one that lasts"
)]
enum Stage {
    OnKernel,
    /// The service thread is installing its rule, or the machine has yet to hear that it has. With the
    /// file for its ledger.
    AwaitingRule(PrivateFd),
    ReadyToPark(PrivateFd),
    Parking(Job<Parking>),
    /// A panic has taken the parking job with it, at a step that nobody knows.
    CutShort,
    Parked(Parked),
    Unparking(Job<Unparked>),
    /// Unsent bytes that the kernel has yet to take, now that it has the connection again.
    Returning(Vec<u8>, DeathResets),
    /// The guardian has yet to let go of the socket, and the take-back then ends like this.
    Releasing(Job<()>, TookBack),
}

pub(super) struct Custody {
    link: NicLink,
    stage: Stage,
    guarded: Option<Arc<GuardedSocket>>,
    drops_when_parked: Option<u32>,
}

impl Custody {
    pub fn new(link: NicLink) -> Self {
        Self {
            link,
            stage: Stage::OnKernel,
            guarded: None,
            drops_when_parked: None,
        }
    }

    #[inline]
    pub fn parked(&self) -> Option<&Parked> {
        match &self.stage {
            Stage::Parked(parked) => Some(parked),
            _ => None,
        }
    }

    pub fn parked_mut(&mut self) -> Option<&mut Parked> {
        match &mut self.stage {
            Stage::Parked(parked) => Some(parked),
            _ => None,
        }
    }

    pub fn has_lost_guardian(&self) -> bool {
        let keeper = self.guarded.as_ref().and_then(|guarded| guarded.keeper());
        keeper.is_some_and(|keeper| keeper.is_over())
    }

    pub fn drops_since_parking(&self, kernel: KernelSocket) -> Option<u32> {
        Some(drops(kernel)?.wrapping_sub(self.drops_when_parked?))
    }

    /// The kernel goes on carrying the flow while a slow rule is installed.
    pub fn steer_and_take_over(
        &mut self,
        base: &Base,
        meter: &mut Meter,
    ) -> Result<Option<Event>, Refusal> {
        if let Stage::OnKernel | Stage::AwaitingRule(_) | Stage::ReadyToPark(_) = self.stage {
            let awaits_rule = ConnectionRule(&self.link.channel).install_ahead()?;
            let ledger = match self.take_ledger() {
                Some(ledger) => ledger,
                None => open_ahead(awaits_rule).map_err(|_| Reason::OutOfResources)?,
            };
            if awaits_rule {
                self.stage = Stage::AwaitingRule(ledger);
                return Ok(None);
            }
            self.stage = Stage::ReadyToPark(ledger);
        }
        self.take_over(base, meter).map(Some)
    }

    /// Only while the kernel carries the flow.
    fn take_ledger(&mut self) -> Option<PrivateFd> {
        match mem::replace(&mut self.stage, Stage::OnKernel) {
            Stage::AwaitingRule(ledger) | Stage::ReadyToPark(ledger) => Some(ledger),
            _ => None,
        }
    }

    #[cold]
    pub fn news_of_rule(&mut self) -> Option<Event> {
        matches!(self.stage, Stage::AwaitingRule(_)).then_some(())?;
        let outcome = self.link.channel.early_rule()?;
        self.stage = Stage::ReadyToPark(self.take_ledger()?);
        Some(outcome.map_or_else(Event::Refused, |()| Event::Steered))
    }

    fn take_over(&mut self, base: &Base, meter: &mut Meter) -> Result<Event, Refusal> {
        let kernel = base.kernel();
        let mut job = match mem::replace(&mut self.stage, Stage::OnKernel) {
            Stage::Parking(job) => job,
            Stage::CutShort => return Err(Refusal::new(Reason::InternalError, Retry::Never)),
            stage => {
                self.stage = stage;
                for direction in [Direction::Receive, Direction::Send] {
                    match meter.compare(base, direction) {
                        Count::Agrees => {}
                        Count::Differs => return Err(UNSEEN_BYTES),
                        Count::NotNow => return Err(Refusal::STARTING),
                    }
                }
                established(kernel)?;
                let file = self.take_ledger().ok_or(Reason::OutOfResources)?;
                // This may be the service thread, and then the program is free to wait meanwhile.
                if base.wishes.is_eager || self.link.channel.early_rule().is_some() {
                    let events = kernel.events(READABLE | WRITABLE);
                    self.link
                        .set_standing_events(events & (READABLE | WRITABLE));
                }
                Job::new(
                    kernel,
                    transit::park(
                        Arc::clone(&self.link),
                        kernel,
                        file,
                        meter.has_sent_syn,
                        base.wishes.is_eager,
                        meter.round_trip,
                    ),
                )
            }
        };
        self.stage = Stage::CutShort;
        let Poll::Ready(parking) = job.poll(kernel) else {
            self.stage = Stage::Parking(job);
            return Ok(Event::AwaitingGuardian);
        };
        self.stage = Stage::OnKernel;
        self.link.set_standing_events(0);
        let (parked, outcome) = parking.ok_or(UNSEEN_BYTES)?;
        if let Some(parked) = parked {
            meter.history.add(EachWay([
                parked.info.bytes_received,
                parked.info.bytes_acked,
            ]));
            meter.history.segments.add(parked.info.segments());
            self.guarded = Some(Arc::clone(&parked.guarded));
            (self.stage, self.drops_when_parked) = (Stage::Parked(parked), drops(kernel));
            meter.traffic = Default::default();
        }
        // The guardian may have gone while nobody could tell this flow.
        let is_guarded = (!self.has_lost_guardian())
            .then_some(())
            .ok_or(Refusal::STARTING);
        outcome.and(is_guarded).map(|()| Event::TookOver)
    }

    /// Goes as far as it can for now.
    pub fn take_back(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack {
        loop {
            if let Some(outcome) = self.step_back(base, meter) {
                return outcome;
            }
        }
    }

    fn step_back(&mut self, base: &mut Base, meter: &mut Meter) -> Option<TookBack> {
        let (link, kernel) = (Arc::clone(&self.link), base.kernel());
        let (connection, ring) = (&link.channel, link.channel.ring());
        let outcome = match mem::replace(&mut self.stage, Stage::OnKernel) {
            Stage::OnKernel
            | Stage::AwaitingRule(_)
            | Stage::ReadyToPark(_)
            | Stage::Parking(_)
            | Stage::CutShort => {
                // A panic, or the loss of the descriptor, may have cut a move short.
                connection.reset();
                ring.inject_segments(&connection.release());
                TookBack::Nothing
            }
            Stage::Parked(parked) => {
                if let Some(gauges) = connection.inspect(|engine| engine.gauges()) {
                    meter.round_trip = (gauges.rtt, gauges.rtt_variance);
                }
                let (state, meter) = ((parked, connection.stop()?), meter.restarted());
                let work = transit::unpark(Arc::clone(&link), state, kernel, meter);
                self.stage = Stage::Unparking(Job::new(kernel, work));
                return None;
            }
            Stage::Unparking(mut job) => match job.poll(kernel) {
                Poll::Pending => {
                    self.stage = Stage::Unparking(job);
                    return Some(TookBack::AwaitingGuardian);
                }
                Poll::Ready(Some(Unparked::Resumed(resumed))) => {
                    *meter = resumed.meter;
                    let outcome =
                        self.write_back(resumed.unsent, resumed.death_resets, base, meter);
                    ring.inject_segments(&resumed.held);
                    outcome
                }
                Poll::Ready(Some(Unparked::Stranded(parked, last))) => {
                    meter.history.add(EachWay([last.unread.len() as u64, 0]));
                    transit::run_on(&link, (&parked, last), kernel, meter.round_trip);
                    self.stage = Stage::Parked(parked);
                    return Some(TookBack::Stranded);
                }
                Poll::Ready(failure) => {
                    let error = match failure {
                        Some(Unparked::Failed(error)) => error,
                        _ => Errno::BADF,
                    };
                    log::info!(
                        "descriptor {}: reset, since the kernel refused it: {error}",
                        kernel.0
                    );
                    // A job that was cut short has not.
                    connection.reset();
                    connection.release();
                    base.keep_on_kernel(match connection.is_suspect() {
                        true => Reason::InternalError,
                        false => Reason::RepairRefused,
                    });
                    TookBack::Failed
                }
            },
            Stage::Returning(unsent, death_resets) => {
                self.write_back(unsent, death_resets, base, meter)
            }
            Stage::Releasing(mut job, outcome) => {
                if job.poll(kernel).is_pending() {
                    self.stage = Stage::Releasing(job, outcome);
                    return Some(TookBack::AwaitingGuardian);
                }
                // Frames may have matched the rule until the guardian removed it.
                ring.poll_all();
                outcome
            }
        };
        let Some(guarded) = self.guarded.take_if(|_| outcome != TookBack::Part) else {
            return Some(outcome);
        };
        let release = async move { guarded.release().await };
        self.stage = Stage::Releasing(Job::new(kernel, release), outcome);
        None
    }

    fn write_back(
        &mut self,
        mut unsent: Vec<u8>,
        death_resets: DeathResets,
        base: &mut Base,
        meter: &mut Meter,
    ) -> TookBack {
        let written = take_back::write(base.kernel(), unsent[..].into());
        meter.add(Direction::Send, written.unwrap_or(0));
        let outcome = match written {
            Ok(written) if written < unsent.len() => {
                self.stage = Stage::Returning(unsent.split_off(written), death_resets);
                return TookBack::Part;
            }
            Ok(_) => TookBack::All,
            // The peer has reset the connection just now, and our send may have used the error up.
            Err(Errno::PIPE) => {
                base.report_reset();
                TookBack::Nothing
            }
            Err(_) => return TookBack::Failed,
        };
        death_resets.end(base.kernel());
        self.link.channel.set_phase(Phase::Kernel);
        outcome
    }
}

/// The service thread may do the take-over, and must not take a number that the program expects.
/// Gives the file for the ledger.
fn open_ahead(awaits_rule: bool) -> sys::Result<PrivateFd> {
    let ledger = ledger::create()?;
    if awaits_rule {
        guardian::provide_for_enrolment();
        take_back::largest_buffer(options::SEND_BUFFER)?;
        take_back::largest_buffer(options::RECEIVE_BUFFER)?;
    }
    Ok(ledger)
}

fn drops(kernel: KernelSocket) -> Option<u32> {
    kernel.memory().ok().map(|memory| memory.drops)
}
