//! The first few microseconds of a blocking receive from a local ring.
//!
//! Most answers come that soon, so the thread keeps the socket's lock and watches just the queue.

use std::hint::spin_loop;
use std::time::Duration;

use super::pace;
use crate::config;
use crate::socket::Socket;
use crate::sys::critical::Critical;

const GLANCES: u32 = 96;
/// Each look takes the queue's cache lines from the writer. One that sends without a break is
/// left alone for this many pauses.
const STREAM_PAUSES: u32 = 32;
const RECEIVES_OF_A_STREAM: u8 = 3;

/// Says whether something has arrived.
#[inline]
pub(super) fn until_arrival(critical: &Critical, socket: &mut Socket) -> bool {
    let is_stream = socket.rhythm.take_receives() >= RECEIVES_OF_A_STREAM;
    let policy = config::current().receive_spin;
    // Another thread's send would have to wait for the lock.
    if socket.rhythm.has_other_sender(critical) || !pace::may_linger(policy) {
        return false;
    }
    let Some(channel) = socket.sole_local_channel() else {
        return false;
    };
    if is_stream {
        (0..STREAM_PAUSES).for_each(|_| spin_loop());
    }
    for _ in 0..GLANCES {
        channel.prefetch();
        if channel.unread() > 0 {
            pace::record_hit(policy, Duration::ZERO, false);
            return true;
        }
        spin_loop();
    }
    false
}
