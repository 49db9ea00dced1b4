//! Waiting for the guardian, for callers that have no socket locked.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::sys;

/// The guardian's own time limit bounds the wait.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let (mut work, mut pause) = (pin!(work), Duration::from_micros(20));
    loop {
        if let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return outcome;
        }
        sys::pause(pause);
        pause = Duration::from_millis(5).min(pause + pause / 4);
    }
}

/// Whether a guardian answers and holds all of this process's guarded sockets, so that they can
/// still be given back once the process has dropped its privileges.
pub fn is_present() -> bool {
    block_on(super::channel::is_answering()) && super::guarded_socket::are_all_guarded()
}
