//! The first microsecond or two of a blocking receive or an epoll_wait, on the local ring.
//!
//! Most answers come that soon, so the thread keeps its lock and watches just the queues.

use std::hint::spin_loop;
use std::time::Duration;

use super::habits::Habits;
use crate::config;
use crate::socket::Socket;
use crate::socket::epoll_set::EpollSet;
use crate::stats::WaitCounter;
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::EpollEvent;

const GLANCES: usize = 96;
const PASSES_PER_CLOCK_READING: usize = 16;
/// Each look takes the queue's cache lines from the writer. So there is none for as many pauses as
/// the quickest answer takes, and a writer that sends without a break is left alone for longer.
const ANSWER_PAUSES: u32 = 4;
const STREAM_PAUSES: u32 = 32;
const RECEIVES_OF_A_STREAM: u8 = 3;
/// How late a kernel descriptor can be reported while members keep turning ready.
const FRESH_ANSWER: Duration = Duration::from_micros(8);

/// Says whether something has arrived.
#[inline]
pub(super) fn until_arrival(guard: &HookGuard, socket: &mut Socket) -> bool {
    let is_stream = socket.rhythm.take_receives() >= RECEIVES_OF_A_STREAM;
    let (habits, policy) = (Habits::of_thread(), config::current().receive_spin);
    // Another thread's send would have to wait for the lock.
    if socket.rhythm.has_other_sender(guard) || !habits.may_linger(policy) {
        return false;
    }
    let Some(channel) = socket.sole_local_channel() else {
        return false;
    };
    let pauses = if is_stream {
        STREAM_PAUSES
    } else {
        ANSWER_PAUSES
    };
    (0..pauses).for_each(|_| spin_loop());
    for _ in 0..GLANCES {
        channel.prefetch();
        if channel.unread() > 0 {
            habits.pace.record_hit(policy, Duration::ZERO, false);
            return true;
        }
        spin_loop();
    }
    false
}

/// Gives how many members have turned ready, or 0 if a ring has news of others. A call that finds
/// one ready at once gets `None` and asks the kernel, as it has to report all that was ready before.
#[inline]
pub(super) fn until_event(set: &mut EpollSet, events: &mut [EpollEvent]) -> Option<usize> {
    let (habits, policy) = (Habits::of_thread(), config::current().spin);
    let stale = set.kernel_was_quiet? + FRESH_ANSWER;
    if !set.is_quiet() || !habits.may_linger(policy) || Moment::now() >= stale {
        return None;
    }
    for pass in 1..=GLANCES / set.hot_members().max(1) {
        let count = set.harvest(events);
        if count > 0 {
            set.count(WaitCounter::SpinHits);
            habits.pace.record_hit(policy, Duration::ZERO, false);
            return Some(count);
        }
        if set.has_announcements() {
            return Some(0);
        }
        // A member that waits for room in its kernel socket makes each pass a system call.
        if pass.is_multiple_of(PASSES_PER_CLOCK_READING) && Moment::now() >= stale {
            break;
        }
        spin_loop();
    }
    None
}
