//! A stranded connection that its program has closed. The service thread finishes it, as Linux does
//! an orphaned socket.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crate::proto::tcp::PeerEnd;
use crate::ring::nic::{Connection, TICK};
use crate::service::{self, Task};
use crate::sys::await_condition;
use crate::sys::clock::Moment;
use crate::sys::per_process::PerProcess;
use crate::{guardian, host};

/// For a peer that takes nothing, or does not close its end. It is Linux's `tcp_fin_timeout`.
const STALL_LIMIT: Duration = Duration::from_secs(60);
/// The same while the process waits to end, which its peer may be waiting for.
const LAST_STALL_LIMIT: Duration = Duration::from_secs(10);
const LINGER_GAP: Duration = Duration::from_millis(100);

static UNDELIVERED: PerProcess<AtomicUsize> = PerProcess::new();
static IS_AWAITED: PerProcess<AtomicBool> = PerProcess::new();

/// Counts one of [`UNDELIVERED`].
struct Undelivered;

impl Drop for Undelivered {
    fn drop(&mut self) {
        UNDELIVERED.get().fetch_sub(1, SeqCst);
    }
}

pub(super) struct Orphan {
    connection: Arc<Connection>,
    /// Another holder may have more to send, so the stream has no clean end.
    is_cut_short: bool,
    /// [`host::changes`], when it was admitted.
    changes: u64,
    debt: Option<Undelivered>,
    /// How many bytes were unacknowledged, and since when.
    progress: (usize, Moment),
}

impl Orphan {
    pub fn adopt(connection: Arc<Connection>, is_cut_short: bool, changes: u64) {
        if !is_cut_short {
            connection.finish();
        }
        UNDELIVERED.get().fetch_add(1, SeqCst);
        let orphan = Self {
            connection,
            is_cut_short,
            changes,
            debt: Some(Undelivered),
            progress: (0, Moment::now()),
        };
        service::schedule(orphan, Duration::ZERO);
    }

    /// Says whether the peer is to be reset, once the connection is over.
    fn review(&mut self, now: Moment) -> Option<bool> {
        let Some(closing) = self.connection.closing() else {
            return Some(true);
        };
        if closing.unacknowledged != self.progress.0 {
            self.progress = (closing.unacknowledged, now);
        }
        let limit = match IS_AWAITED.get().load(SeqCst) {
            true => LAST_STALL_LIMIT,
            false => STALL_LIMIT,
        };
        let must_end = now >= self.progress.1 + limit || self.changes != host::changes();
        match closing.peer {
            PeerEnd::Reset => Some(false),
            // Nobody will read them.
            peer if peer == PeerEnd::Unserved || self.connection.unread() > 0 => Some(true),
            peer if closing.is_delivered => {
                self.debt = None;
                // A new guardian can attach its XDP program only once this ring has closed.
                let is_over = peer == PeerEnd::Finished || guardian::present().is_ok();
                (is_over || must_end).then_some(false)
            }
            _ => (must_end || self.is_cut_short && closing.unacknowledged == 0).then_some(true),
        }
    }
}

impl Task for Orphan {
    fn run(&mut self) -> Option<Duration> {
        let Some(resets) = self.review(Moment::now()) else {
            return Some(self.debt.as_ref().map_or(LINGER_GAP, |_| TICK));
        };
        match resets {
            true => self.connection.reset(),
            false => _ = self.connection.stop(),
        }
        self.connection.release();
        None
    }
}

/// Called before the process ends, since nobody else could send their bytes.
pub fn await_orphans() {
    let is_done = || UNDELIVERED.get().load(SeqCst) == 0 || !service::is_alive();
    IS_AWAITED.get().store(true, SeqCst);
    while !await_condition(LAST_STALL_LIMIT, is_done) {}
    IS_AWAITED.get().store(false, SeqCst);
}
