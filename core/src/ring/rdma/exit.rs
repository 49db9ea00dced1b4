//! The last words of a process that exits or calls exec. A partner that hears none on a flow, from
//! the process or from its guardian, resets the connection.

use std::sync::Mutex;
use std::time::Duration;

use super::ring::State;
use super::{is_on, keeper};
use crate::sys::clock::Moment;
use crate::sys::per_process::PerProcess;
use crate::sys::{await_condition, lock};

/// Long enough for TCP to send a lost segment again, twice.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

static SAID: PerProcess<Mutex<Option<Moment>>> = PerProcess::new();

/// No flow may join meanwhile. It passes, since an exec can fail.
pub(super) fn is_under_way() -> bool {
    lock(SAID.get()).is_some_and(|said| said.elapsed() < 2 * DRAIN_TIMEOUT)
}

/// Called once the borrowed flows have been given back.
pub fn drain_on_exit() {
    if !is_on() {
        return;
    }
    *lock(SAID.get()) = Some(Moment::now());
    let rings = keeper::rings();
    for ring in &rings {
        ring.change(|state| state.session.close_unopened());
    }
    // When a socket is closed with input unread, Linux drops what is unacknowledged.
    let has_been_heard = |state: &mut State| {
        (state.control.as_ref())
            .is_none_or(|control| state.session.outbox.is_empty() && control.is_flushed())
    };
    await_condition(DRAIN_TIMEOUT, || {
        rings.iter().all(|ring| {
            ring.serve();
            ring.change(has_been_heard)
        })
    });
}
