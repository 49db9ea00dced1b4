//! The service thread's rounds of the flows that have had something to read lately.
//!
//! A quiet flow on the local ring is not visited. Its partner's next send **stirs** it.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use crate::fd::AnyHandle;
use crate::handover::Attention;
use crate::ring::local;
use crate::service::{self, Beat};
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

/// It bounds the cost of very many busy flows, which are then visited less often.
const MOST_VISITS: usize = 512;

static ROUNDS: PerProcess<Mutex<Rounds>> = PerProcess::new();

#[derive(Default)]
struct Rounds {
    due: VecDeque<AnyHandle>,
    is_running: bool,
    /// This round has met a flow that cannot wait for a slow beat.
    is_urgent: bool,
}

/// Called during a visit.
pub(super) fn come_back_soon() {
    lock(ROUNDS.get()).is_urgent = true;
}

/// Has a socket visited until it is quiet. Its sink sees to it that none is entered twice.
pub(super) fn enter(socket: AnyHandle) {
    let mut rounds = lock(ROUNDS.get());
    rounds.due.push_back(socket);
    if !std::mem::replace(&mut rounds.is_running, true) {
        local::set_polled(true);
        let mut has_read = false;
        service::schedule(move || make_round(&mut has_read), Duration::ZERO);
    }
}

/// `has_read` says whether the last round found that the program had read from any flow.
fn make_round(has_read: &mut bool) -> Option<Duration> {
    local::deliver_stirs();
    let is_busy = std::mem::take(has_read);
    let count = lock(ROUNDS.get()).due.len().min(MOST_VISITS);
    for _ in 0..count {
        // It stays first until it has been visited, in case that panics.
        let socket = *lock(ROUNDS.get()).due.front()?;
        let attention = socket.visit(is_busy);
        *has_read |= attention == Attention::Read;
        let due = &mut lock(ROUNDS.get()).due;
        due.pop_front();
        due.extend((attention != Attention::Quiet).then_some(socket));
    }
    let mut rounds = lock(ROUNDS.get());
    if !rounds.due.is_empty() {
        // Bytes are seen within one, and count as neglected after two more.
        return Some(match std::mem::take(&mut rounds.is_urgent) {
            true => Beat::Quick.until_next(),
            false => service::until_beat(),
        });
    }
    rounds.is_running = false;
    local::set_polled(false);
    drop(rounds);
    local::deliver_stirs();
    None
}
