//! Waiting for the guardian, for callers that have no socket locked.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::channel::{Channel, Outcome};
use super::message::Request;
use crate::sys::private_fd::{Passed, PrivateFd};
use crate::sys::{self, Errno};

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

/// Makes one request over a channel of its own.
pub fn ask_once(
    socket: PrivateFd,
    request: Request,
    packet: &[u8],
    attached: &[Passed],
) -> Outcome {
    let mut channel = Channel::new(socket);
    channel.queue(request, packet, attached, true)?;
    block_on(poll_fn(|_| channel.collect((request.tuple, None)))).unwrap_or(Err(Errno::PIPE.into()))
}
