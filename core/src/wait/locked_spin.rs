//! The first microsecond or two of a blocking receive or an epoll_wait, on the local ring.
//!
//! Most answers come that soon, so the thread keeps its lock and watches just the queues.

use std::hint::spin_loop;
use std::time::Duration;

use super::thread_state::ThreadWaitState;
use crate::config;
use crate::epoll::EpollSet;
use crate::socket::Socket;
use crate::stats::WaitCounter;
use crate::sys::clock::{Cycle, Moment};
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::EpollEvent;

const POLLS: usize = 96;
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
pub fn until_arrival(guard: &HookGuard, socket: &mut Socket) -> bool {
    let (state, policy) = (ThreadWaitState::of(guard), config::current().receive_spin);
    let receives = socket.base().hints.begin_wait(guard);
    let channel = socket.local_channel();
    let (Some(receives), Some(channel), true) = (receives, channel, state.may_spin_locked(policy))
    else {
        return false;
    };
    let pauses = match receives {
        RECEIVES_OF_A_STREAM.. => STREAM_PAUSES,
        _ => ANSWER_PAUSES,
    };
    (0..pauses).for_each(|_| spin_loop());
    for _ in 0..POLLS {
        channel.prefetch();
        if channel.unread() > 0 {
            state.budget.record_hit(policy, [Duration::ZERO; 2], false);
            return true;
        }
        spin_loop();
    }
    false
}

/// Gives how many members have turned ready, or 0 if a ring has news of others. A call that finds
/// one ready at once gets `None` and asks the kernel, as it has to report all that was ready before.
#[inline]
pub fn until_event(
    guard: &HookGuard,
    set: &mut EpollSet,
    events: &mut [EpollEvent],
) -> Option<usize> {
    let (state, policy) = (ThreadWaitState::of(guard), config::current().spin);
    let stale = set.kernel_was_quiet? + FRESH_ANSWER;
    if !set.is_quiet() || !state.may_spin_locked(policy) || Moment::now() >= stale {
        return None;
    }
    for pass in 1..=POLLS / set.hot_members().max(1) {
        let count = match set.harvest_one(events) {
            Some(count) => count,
            None => {
                let began = Cycle::before_loads();
                if set.has_announcements() {
                    return Some(0);
                }
                set.harvest(events, began)
            }
        };
        if count > 0 {
            set.count(WaitCounter::SpinHits);
            state.budget.record_hit(policy, [Duration::ZERO; 2], false);
            return Some(count);
        }
        // A member that waits for room in its kernel socket makes each pass a system call.
        if pass.is_multiple_of(PASSES_PER_CLOCK_READING) && Moment::now() >= stale {
            break;
        }
        spin_loop();
    }
    None
}
