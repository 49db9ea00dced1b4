//! Sending on a stream.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::Duration;

use super::driver::{AnyPath, Steady, Stream, on_path};
use super::paired::PairedPath;
use super::path::{Sent, StreamPath};
use super::source::Source;
use crate::fd::Direction;
use crate::handover::{Event, Inflow, Outflow, PendingError, Release, Unread};
use crate::ring::Transport;
use crate::socket::base::Base;
use crate::socket::kinds::Socket;
use crate::socket::transfer::{AtOnce, Attempt, Transfer, unserved_flag};
use crate::stats::Reason;
use crate::sys::buffers::Payload;
use crate::sys::{Errno, side_stack};

/// Hints about segments mean nothing on the local ring, which delivers at once.
const SERVED_FLAGS: c_int = libc::MSG_DONTWAIT
    | libc::MSG_NOSIGNAL
    | libc::MSG_MORE
    | libc::MSG_EOR
    | libc::MSG_DONTROUTE
    | libc::MSG_CONFIRM
    | libc::MSG_WAITALL;

/// The socket's lock is not fair, so a thread that waits for it needs time to wake.
const TURN_GAP: Duration = Duration::from_micros(50);

/// Sends on a steady flow, where it goes in as one piece. `outcome` is set as soon as the bytes have
/// moved, since after a panic they must not move again.
#[inline(always)]
pub fn send_at_once(stream: &mut Stream, payload: impl Payload, outcome: &Cell<AtOnce>) {
    if stream.steady == Steady::Nothing || stream.base.may_have_error() {
        return;
    }
    let heeds_congestion = stream.handover.heeds_congestion();
    let event = match &stream.path {
        AnyPath::Local(path) => send_whole(path, &stream.base, payload, outcome, heeds_congestion),
        _ => side_stack::run_inside(|| send_elsewhere(stream, payload, outcome)),
    };
    stream.report(event);
}

#[inline(always)]
fn send_whole<T: Transport>(
    path: &PairedPath<T>,
    base: &Base,
    payload: impl Payload,
    outcome: &Cell<AtOnce>,
    heeds_congestion: bool,
) -> Option<Event> {
    if !path.is_quiet() || !path.link.channel.send_whole(payload) {
        return None;
    }
    outcome.set(AtOnce::Moved(payload.size()));
    (base.status).count_on_ring(Direction::Send, 1, payload.size());
    path.review_send(base, Sent::All, heeds_congestion)
}

#[inline(always)]
fn send_elsewhere(
    stream: &mut Stream,
    payload: impl Payload,
    outcome: &Cell<AtOnce>,
) -> Option<Event> {
    if let AnyPath::Nic(path) = &stream.path {
        // A reset that has arrived has to fail this send.
        path.poll();
        if path.has_news(&stream.meter) {
            stream.hear_news();
        }
    }
    let (base, heeds_congestion) = (&stream.base, stream.handover.heeds_congestion());
    match &stream.path {
        AnyPath::Rdma(path) => send_whole(path, base, payload, outcome, heeds_congestion),
        AnyPath::Nic(path) if payload.size() <= path.largest_whole_send() => {
            if path.send_whole(base, &mut stream.meter, payload) {
                outcome.set(AtOnce::Moved(payload.size()));
                return path.review_send(base, Sent::All, heeds_congestion);
            }
            let mut rest = payload.buffers();
            let sent = path.send(base, &mut stream.meter, &mut rest, 0);
            if rest.remaining() < payload.size() {
                outcome.set(AtOnce::Moved(payload.size() - rest.remaining()));
            }
            path.review_send(base, sent, heeds_congestion)
        }
        _ => None,
    }
}

/// The kernel has refused nothing, so it would give no edge when sends may go on.
fn hold(stream: &Stream) -> Attempt {
    stream.base.link().inspect(|link| link.note_congestion());
    Attempt::Unready(0)
}

/// Any other send.
pub struct Sending<S> {
    source: S,
    len: usize,
    flags: c_int,
}

impl<S: Source> Sending<S> {
    #[inline]
    pub fn new(source: S, flags: c_int) -> Self {
        let len = source.remaining();
        Self { source, len, flags }
    }

    /// Gives `None` if there is more to send, on the ring or after a give-back.
    #[inline]
    fn write_ring(&mut self, stream: &mut Stream) -> Option<Attempt> {
        let (base, meter) = (&stream.base, &mut stream.meter);
        let heeds_congestion = stream.handover.heeds_congestion();
        let (sent, event) = on_path!(&stream.path, path => {
            let sent = path.send(base, meter, &mut self.source, self.flags);
            (sent, path.review_send(base, sent, heeds_congestion))
        })?;
        stream.report(event);
        match sent {
            // The kernel knows what is wrong with the source, and how to say so.
            Sent::SourceFailed if self.progress() == 0 => {
                Some(Attempt::unserved(&mut stream.base, "a bad buffer or file"))
            }
            Sent::All | Sent::SourceFailed => Some(Attempt::Finished(Ok(self.progress()))),
            Sent::SourceSlow => Some(Attempt::Fetch),
            Sent::TurnOver => Some(Attempt::Pause(TURN_GAP)),
            // Only the kernel's EAGAIN would end a wait that we cannot see.
            Sent::Full
                if stream.handover.inflow() == Inflow::Kernel && stream.base.may_wait_unseen() =>
            {
                stream.give_back(Release::for_now(Reason::UnseenWait, Unread::Keep));
                None
            }
            Sent::Full if stream.handover.outflow() == Outflow::Ring => Some(Attempt::Unready(0)),
            Sent::Full | Sent::Again | Sent::Broken | Sent::Outgrown => None,
        }
    }

    #[inline(never)]
    fn write_kernel(&mut self, stream: &mut Stream) -> Attempt {
        let kernel = stream.base.kernel();
        while self.source.remaining() > 0 {
            // A call that has moved bytes returns their count, and leaves an error to the next.
            let has_moved = self.progress() > 0;
            if has_moved && (stream.base.holds_error() || stream.base.has_kernel_error()) {
                break;
            }
            let quiet = if has_moved { libc::MSG_NOSIGNAL } else { 0 };
            match self.source.send_to_kernel(kernel, self.flags | quiet) {
                Ok(0) => break,
                Ok(len) => stream.count_on_kernel(Direction::Send, len),
                Err(Errno::AGAIN) => return Attempt::Unready(0),
                Err(Errno::INPROGRESS) => return Attempt::Fetch,
                Err(error) => {
                    if has_moved && error == Errno::CONNRESET {
                        stream.base.set_error(PendingError::Held(error));
                    }
                    return Attempt::Finished(self.give_up(error));
                }
            }
        }
        Attempt::Finished(Ok(self.progress()))
    }
}

impl<S: Source> Transfer for Sending<S> {
    const DIRECTION: Direction = Direction::Send;
    const TIMES_EACH_STEP: bool = S::TIMES_EACH_STEP;

    #[inline]
    fn flags(&self) -> c_int {
        self.flags
    }

    #[inline]
    fn attempt(&mut self, socket: &mut Socket, may_delegate: bool) -> Attempt {
        let Socket::Stream(stream) = socket else {
            return Attempt::Delegate;
        };
        stream.begin_call();
        if self.source.is_gone() {
            return Attempt::Finished(self.give_up(Errno::BADF));
        }
        if self.flags & !SERVED_FLAGS != 0 {
            return Attempt::unserved(
                &mut stream.base,
                unserved_flag(self.flags).unwrap_or("a rare flag"),
            );
        }
        loop {
            let has_moved = self.progress() > 0;
            if !has_moved && let Some(error) = stream.take_error(Direction::Send) {
                return Attempt::Finished(Err(error));
            }
            let quiet = if has_moved { libc::MSG_NOSIGNAL } else { 0 };
            if let Some(stranding) = &stream.stranding
                && let Some(error) = stranding.refuse_send(self.flags | quiet)
            {
                return Attempt::Finished(self.give_up(error));
            }
            match stream.handover.outflow() {
                Outflow::Ring => match self.write_ring(stream) {
                    Some(attempt) => return attempt,
                    None => continue,
                },
                Outflow::Held => {
                    return (stream.grace_pause()).map_or_else(|| hold(stream), Attempt::Pause);
                }
                Outflow::Kernel
                    if may_delegate && !has_moved && !stream.handover.is_unanswered() =>
                {
                    return Attempt::Delegate;
                }
                Outflow::Kernel => return self.write_kernel(stream),
            }
        }
    }

    #[inline]
    fn before_wait(&mut self) {
        self.source.before_wait();
    }

    fn fetch(&mut self) {
        self.source.fetch();
    }

    #[inline]
    fn progress(&self) -> usize {
        self.len - self.source.remaining()
    }
}
