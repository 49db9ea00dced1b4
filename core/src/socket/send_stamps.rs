//! How a socket's [`ErrorQueue`] is kept, and shown to the program's waits.

use std::net::SocketAddr;
use std::time::Duration;

use super::base::Base;
use super::error_queue::ErrorQueue;
use super::timestamps::Timestamps;
use crate::ring::nic::SendStamp;
use crate::service;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::hook_guard;

/// A registration cannot be lifted while a thread is in the kernel's epoll_wait.
const LIFT_GAP: Duration = Duration::from_millis(20);

/// Called after the program has set one of [`Timestamps::OPTIONS`].
pub fn follow_options(base: &mut Base) {
    let (kernel, timestamps) = (base.kernel(), Timestamps::of(base.kernel()));
    if base.error_queue.is_none() && timestamps.concern_sends() {
        // Another holder may have set them long ago.
        let before = match base.holding().is_shared() {
            true => timestamps,
            false => Timestamps::default(),
        };
        base.error_queue = Some(Box::new(ErrorQueue::new(base.protocol, before)));
    }
    if let Some(queue) = &mut base.error_queue {
        queue.follow(kernel, timestamps);
    }
}

/// Whether a ring could stamp its sends as the kernel would, and the program would notice.
pub(super) fn check(base: &mut Base, timestamps: Timestamps) -> Result<(), Reason> {
    if timestamps.of_sends().is_none() {
        return Ok(());
    }
    let new = || Box::new(ErrorQueue::new(base.protocol, timestamps));
    let is_lost = !base.error_queue.get_or_insert_with(new).knows_numbers();
    base.refuse_for(is_lost.then_some("SOF_TIMESTAMPING_OPT_ID"))?;
    base.check_waits()
}

/// Whether a stamp that a ring made now would overtake one of the kernel's.
pub(super) fn would_overtake(base: &mut Base) -> bool {
    let kernel = base.kernel();
    (base.error_queue.as_mut()).is_some_and(|queue| queue.is_behind_kernel(kernel))
}

/// `source` is of the socket's own family.
pub(super) fn add(base: &mut Base, stamps: Vec<SendStamp>, source: SocketAddr) {
    if let Some(queue) = base.error_queue.as_mut().filter(|_| !stamps.is_empty()) {
        (stamps.into_iter()).for_each(|stamp| queue.push(stamp, source));
        announce(base);
    }
}

/// As on Linux, each new stamp is an edge, and so is each read that leaves one.
pub(super) fn announce(base: &mut Base) {
    let was_shown = base.link().is_some_and(|link| link.has_error());
    base.show_error();
    if was_shown && base.has_send_stamps() {
        base.link().inspect(|link| base.registrations.relink(link));
    }
    lift(base);
}

fn are_hidden_from_epoll(base: &Base) -> bool {
    base.has_send_stamps() && !base.is_kernel_only() && !base.registrations.are_lifted()
}

/// Has the service thread [`lift`] its registrations, if need be.
pub(super) fn lift_after(base: &mut Base, pause: Duration) {
    if are_hidden_from_epoll(base) {
        let now = Moment::now();
        base.wake_by(Some(now + pause), now);
    }
}

pub(super) fn lift(base: &mut Base) {
    if !are_hidden_from_epoll(base) {
        return;
    }
    // Asking whether a one-shot has fired opens a descriptor.
    let with_one_shots = base.wishes.is_eager || !hook_guard::is_service();
    if base.check_holders().is_err() || base.lift_registrations(with_one_shots).is_err() {
        return lift_after(base, service::PERIOD);
    }
    if base.registrations.are_lifted() {
        base.link().inspect(|link| base.registrations.relink(link));
    }
    lift_after(base, LIFT_GAP);
}
