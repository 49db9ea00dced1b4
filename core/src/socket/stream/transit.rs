//! Moving a connection between its kernel socket and a NIC ring's engine.
//!
//! Any step may need the guardian's answer. So each move is a future, which the machine has polled
//! until it is done, with the socket unlocked in between.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};

use super::blueprint::{Blueprint, KEEPALIVE};
use super::meter::Meter;
use super::parked::Parked;
use super::take_back::DeathResets;
use super::timeouts;
use crate::fd::Direction;
use crate::guardian::{GuardedSocket, REPAIR_REFUSED, Repair};
use crate::handover::{Outflow, Refusal, Retry};
use crate::proto::tcp::{Engine, Micros, Snapshot};
use crate::ring::nic::{Connection, ConnectionRule};
use crate::shm::ledger::{Ledger, Phase};
use crate::socket::link::Link;
use crate::socket::{ban, options};
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::PrivateFd;
use crate::sys::tcp_info::TcpInfo;
use crate::sys::{Errno, clock};

pub(super) type NicLink = Arc<Link<Arc<Connection>>>;

/// A move that is under way on `kernel`.
pub(super) struct Job<T> {
    kernel: KernelSocket,
    work: Pin<Box<dyn Future<Output = T> + Send>>,
}

impl<T> Job<T> {
    pub fn new(kernel: KernelSocket, work: impl Future<Output = T> + Send + 'static) -> Self {
        let work = Box::pin(work);
        Self { kernel, work }
    }

    /// Gives `None` if the socket has been closed behind our back, and the number means another.
    pub fn poll(&mut self, kernel: KernelSocket) -> Poll<Option<T>> {
        match kernel == self.kernel {
            true => (self
                .work
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop())))
            .map(Some),
            false => Poll::Ready(None),
        }
    }
}

pub(super) fn established(kernel: KernelSocket) -> Result<TcpInfo, Refusal> {
    match kernel.tcp_info() {
        Ok(info) if !info.is_established() => Err(Reason::Closing.into()),
        Ok(info) if info.has_rare_options() => {
            Err(Refusal::new(Reason::TcpFeature, Retry::NextRing))
        }
        Ok(info) if info.is_timing_out() => Err(Refusal::new(Reason::PathTrouble, Retry::Soon)),
        info => info.map_err(|_| Reason::Closing.into()),
    }
}

/// If the socket is parked, the engine runs, and a refusal means that it has to be given back.
pub(super) type Parking = (Option<Parked>, Result<(), Refusal>);

/// `file` is for the ledger.
pub(super) async fn park(
    link: NicLink,
    kernel: KernelSocket,
    file: PrivateFd,
    has_connected: bool,
    is_eager: bool,
    last_round_trip: (Micros, Micros),
) -> Parking {
    let patience = timeouts::patience(kernel, kernel.option(KEEPALIVE) == Ok(1), is_eager);
    let guarded = match GuardedSocket::enrol(kernel, &file).await {
        Ok(guarded) => Arc::new(guarded),
        Err(refusal) => return (None, Err(refusal)),
    };
    let parking = steer_and_park(&link.channel, &guarded, kernel, &file, has_connected);
    let (parked, snapshot, ledger) = match parking.await {
        Ok(parked) => parked,
        Err(refusal) => {
            link.channel.ring().inject_segments(&link.channel.release());
            guarded.release().await;
            return (None, Err(refusal));
        }
    };
    let _transit = link.begin_transit();
    link.channel.answer_for(Some(&snapshot));
    let vacated = parked.vacate(kernel, &snapshot).await;
    if vacated.is_err() && guarded.is_deserted(kernel) {
        let _ = parked.idle(kernel, &snapshot);
    }
    let options = options::segmenting(kernel);
    let mut terms = parked.terms;
    if terms.rtt == 0 {
        (terms.rtt, terms.rtt_variance) = last_round_trip;
    }
    let mut engine = Engine::new(terms, snapshot, options, clock::monotonic());
    engine.set_patience(patience, clock::monotonic());
    link.channel.start(engine, Some(ledger));
    link.clear_kernel_news();
    link.set_outflow(Outflow::Ring);
    (Some(parked), vacated.map_err(|_| REPAIR_REFUSED))
}

async fn steer_and_park(
    connection: &Arc<Connection>,
    guarded: &Arc<GuardedSocket>,
    kernel: KernelSocket,
    ledger: &PrivateFd,
    has_connected: bool,
) -> Result<(Parked, Snapshot, Ledger), Refusal> {
    if ban::CREDENTIAL_CHANGES.get().load(SeqCst) > 0 {
        return Err(Refusal::STARTING);
    }
    if let Some(anchor) = connection.ring().anchor() {
        guarded.anchor(anchor).map_err(|_| Refusal::STARTING)?;
    }
    ConnectionRule(connection).install()?;
    guarded.answers().await?;
    let info = established(kernel)?;
    let blueprint = Blueprint::of(kernel, &info, has_connected);
    Parked::park(Arc::clone(guarded), kernel, blueprint, info, ledger).await
}

/// A connection that the kernel has again, all but its unsent bytes.
pub(super) struct Resumed {
    /// The kernel's totals, which have started afresh.
    pub meter: Meter,
    pub unsent: Vec<u8>,
    /// Frames that the kernel has yet to see.
    pub held: Vec<Vec<u8>>,
    pub death_resets: DeathResets,
}

#[expect(clippy::large_enum_variant, reason = "it is moved once")]
pub(super) enum Unparked {
    Resumed(Resumed),
    /// The socket is still parked, since only a guardian could finish it.
    Stranded(Parked, Snapshot),
    Failed(Errno),
}

/// Starts an engine that can end the connection by itself.
pub(super) fn run_on(
    link: &NicLink,
    (parked, last): (&Parked, Snapshot),
    kernel: KernelSocket,
    round_trip: (Micros, Micros),
) {
    let (mut terms, now) = (parked.terms, clock::monotonic());
    (terms.rtt, terms.rtt_variance) = round_trip;
    let mut engine = Engine::new(terms, last, options::segmenting(kernel), now);
    let patience = timeouts::patience(kernel, parked.blueprint.keeps_alive(), true);
    engine.set_patience(patience, now);
    link.channel.take_endings_on();
    link.channel.start(engine, None);
    link.revise();
}

/// Unless it is stranded, leaves a working kernel socket, or one that has been reset at both ends.
pub(super) async fn unpark(
    link: NicLink,
    (parked, mut last): (Parked, Snapshot),
    kernel: KernelSocket,
    mut meter: Meter,
) -> Unparked {
    let (connection, _transit) = (&link.channel, link.begin_transit());
    let is_whole = !Parked::is_broken(kernel) && !connection.is_suspect();
    if is_whole && !parked.guarded.can_leave_repair(kernel).await {
        return Unparked::Stranded(parked, last);
    }
    let Parked {
        blueprint, guarded, ..
    } = &parked;
    let resumed = async {
        if !is_whole {
            return Err(Errno::CONNABORTED);
        }
        blueprint.rebuild(guarded, kernel, &last).await?;
        connection.set_phase(Phase::Rebuilt);
        // Nothing moves while the filter is on.
        meter.adopt_kernels(kernel, Direction::Receive)?;
        meter.adopt_kernels(kernel, Direction::Send)?;
        kernel.remove_filter()?;
        // A guardian lifts the rule together with repair mode, so that its death leaves both or neither.
        let held = Repair::is_allowed(kernel).then(|| connection.release());
        // The probe's answer replaces any ACK that was lost meanwhile.
        let how = match last.outgoing.is_empty() {
            true => Repair::OffWithoutProbe,
            false => Repair::Off,
        };
        let death_resets = DeathResets::new(kernel);
        let left = blueprint.leave_repair(guarded, kernel, how).await;
        left.inspect_err(|_| death_resets.end(kernel))?;
        connection.answer_for(None);
        Ok((held.unwrap_or_else(|| connection.release()), death_resets))
    };
    match resumed.await {
        Ok((held, death_resets)) => Unparked::Resumed(Resumed {
            meter,
            unsent: last.outgoing.split_off(last.sent),
            held,
            death_resets,
        }),
        Err(_) if is_whole && guarded.is_deserted(kernel) && parked.idle(kernel, &last).is_ok() => {
            Unparked::Stranded(parked, last)
        }
        Err(error) => {
            connection.reset();
            connection.release();
            // The guardian must not take a half-built socket for a whole one.
            connection.set_phase(Phase::Ledger);
            let _ = kernel.remove_filter();
            let _ = blueprint
                .leave_repair(guarded, kernel, Repair::OffWithoutProbe)
                .await;
            Unparked::Failed(error)
        }
    }
}
