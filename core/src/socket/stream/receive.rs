//! Receiving from a stream.

use std::cell::Cell;
use std::ffi::c_int;

use super::driver::{AnyPath, Steady, Stream, on_path};
use super::heir::Heir;
use super::nic;
use super::path::StreamPath;
use crate::fd::Direction;
use crate::handover::{Event, Inflow, PendingError};
use crate::ring::nic::Arrived;
use crate::socket::kinds::Socket;
use crate::socket::timestamps::Timestamps;
use crate::socket::transfer::{AtOnce, Attempt, Transfer, unserved_flag};
use crate::sys::buffers::{BuffersMut, Room};
use crate::sys::poll::READABLE;
use crate::sys::{Errno, Result, side_stack};

const SERVED_FLAGS: c_int = libc::MSG_DONTWAIT
    | libc::MSG_PEEK
    | libc::MSG_WAITALL
    | libc::MSG_NOSIGNAL
    | libc::MSG_CMSG_CLOEXEC;

/// Receives from a steady flow, where the bytes lie in one piece.
#[inline(always)]
pub fn receive_at_once(stream: &mut Stream, buffer: &mut impl Room, flags: c_int) -> AtOnce {
    let wants_all = flags & libc::MSG_WAITALL != 0;
    let base = &stream.base;
    match &stream.path {
        _ if stream.steady != Steady::Everything || base.may_have_error() => AtOnce::Unusual,
        AnyPath::Local(path) if path.is_quiet() => {
            match path.link.channel.receive_whole(buffer, wants_all) {
                // A call that goes on to wait looks at the kernel socket there.
                Some(0) => match base.wait_limit(Direction::Receive, flags) {
                    None if path.is_kernel_check_due() => AtOnce::Unusual,
                    _ => AtOnce::Empty,
                },
                Some(len) => {
                    base.status.count_on_ring(Direction::Receive, 1, len);
                    AtOnce::Moved(len)
                }
                None => AtOnce::Unusual,
            }
        }
        AnyPath::Nic(_) if !wants_all => {
            side_stack::run_inside(|| receive_from_nic(stream, buffer))
        }
        _ => AtOnce::Unusual,
    }
}

/// Whether a `recvmsg` has a [`Report`] to give.
#[inline(always)]
pub fn has_report(stream: &Stream) -> bool {
    stream.base.reports_unread() || stream.timestamps().is_some()
}

#[inline(always)]
fn receive_from_nic(stream: &mut Stream, buffer: &mut impl Room) -> AtOnce {
    if matches!(&stream.path, AnyPath::Nic(it) if it.has_news(&stream.meter)) {
        stream.hear_news();
    }
    let (AnyPath::Nic(path), Steady::Everything) = (&stream.path, stream.steady) else {
        return AtOnce::Unusual;
    };
    let mut moved = 0;
    let trouble = path.receive_by(&stream.base, &mut stream.meter, |unread| {
        let copied = match unread {
            [whole, []] if buffer.put(whole.into()) => (whole.len().min(buffer.size()), true),
            _ => nic::fill(&mut buffer.buffers(), unread),
        };
        moved = copied.0;
        copied
    });
    let is_ending = || path.connection().is_none_or(|it| it.ending().is_some());
    match moved {
        0 if trouble != Ok(None) || is_ending() => AtOnce::Unusual,
        0 => AtOnce::Empty,
        len => AtOnce::Moved(len),
    }
}

/// Any other receive.
pub struct Receiving<'a> {
    whole: BuffersMut<'a>,
    rest: BuffersMut<'a>,
    flags: c_int,
    report: Option<&'a Cell<Report>>,
}

/// The control messages of a receive that the kernel has not made.
#[derive(Clone, Copy, Default)]
pub struct Report {
    pub time: Option<(Timestamps, Arrived)>,
    /// Under TCP_INQ.
    pub left: Option<usize>,
}

/// How a read from the ring or from the kernel socket has ended.
enum Read {
    /// The inflow has changed, or may have more.
    Again,
    /// Nothing more for now, beyond this many peeked bytes of the ring.
    Dry(usize),
    Ended(Result<usize>),
}

impl<'a> Receiving<'a> {
    #[inline]
    pub fn new(buffers: BuffersMut<'a>, flags: c_int) -> Self {
        Self {
            whole: buffers,
            rest: buffers,
            flags,
            report: None,
        }
    }

    /// For a recvmsg. `report` is filled in, unless the call is delegated.
    #[inline]
    pub fn reporting(self, report: &'a Cell<Report>) -> Self {
        let report = Some(report);
        Self { report, ..self }
    }

    #[inline]
    fn has(&self, flags: c_int) -> bool {
        self.flags & flags != 0
    }

    #[inline]
    fn is_satisfied(&self) -> bool {
        self.progress() > 0 && (!self.has(libc::MSG_WAITALL) || self.rest.remaining() == 0)
    }

    #[inline(always)]
    fn read(&mut self, stream: &mut Stream, may_delegate: bool) -> Attempt {
        stream.begin_call();
        if self.has(!SERVED_FLAGS) {
            return match self.has(libc::MSG_OOB) && !stream.is_on_nic() {
                true => Attempt::Delegate,
                false => Attempt::unserved(
                    &mut stream.base,
                    unserved_flag(self.flags).unwrap_or("a rare flag"),
                ),
            };
        }
        self.start_over_if_peeking();
        let peeks_at_all = self.has(libc::MSG_PEEK) && self.has(libc::MSG_WAITALL);
        loop {
            if stream.handover.inflow() == Inflow::Switching && stream.view().missing() == Some(0) {
                stream.run(Event::Look);
            }
            let may_delegate = may_delegate && (self.progress() == 0 || self.has(libc::MSG_PEEK));
            let is_last = stream.stranding.as_ref().is_some_and(|it| it.is_input_over);
            if self.progress() == 0
                && let Some(error) = stream.take_error(Direction::Receive)
            {
                return Attempt::Finished(Err(error));
            }
            let has_kernel_bytes = || stream.base.kernel().unread() != Ok(0);
            let read = match stream.handover.inflow() {
                Inflow::Ring => self.read_ring(stream),
                Inflow::Held => Read::Dry(0),
                Inflow::Kernel if may_delegate && stream.heir.is_none() => {
                    return Attempt::Delegate;
                }
                // Only the kernel has the timestamps of its own bytes.
                Inflow::Switching if may_delegate && stream.timestamps().is_some() => {
                    match stream.base.kernel().events(READABLE) {
                        0 => Read::Dry(0),
                        _ => return Attempt::Delegate,
                    }
                }
                // poll cannot wait for more than the bytes that the kernel socket has already.
                Inflow::Switching if peeks_at_all && may_delegate && has_kernel_bytes() => {
                    return Attempt::unserved(&mut stream.base, "MSG_PEEK with MSG_WAITALL");
                }
                _ => self.read_kernel(stream),
            };
            let peeked = match read {
                Read::Again => continue,
                Read::Ended(result) => return Attempt::Finished(result),
                Read::Dry(_) if is_last => return Attempt::Finished(Ok(self.progress())),
                Read::Dry(peeked) => peeked,
            };
            let needs_more = self.rest.remaining() > 0 || stream.handover.is_in_transit();
            if let Some(time) = stream.grace_pause().filter(|_| needs_more) {
                return Attempt::Pause(time);
            }
            if self.is_satisfied() || self.progress() > 0 && stream.base.holds_error() {
                return Attempt::Finished(Ok(self.progress()));
            }
            return Attempt::Unready(peeked);
        }
    }

    #[inline]
    fn read_ring(&mut self, stream: &mut Stream) -> Read {
        let (before, is_peek) = (self.progress(), self.has(libc::MSG_PEEK));
        let (base, meter) = (&stream.base, &mut stream.meter);
        let received =
            on_path!(&stream.path, path => path.receive(base, meter, &mut self.rest, is_peek));
        let mut event = match received.transpose() {
            Ok(event) => event.flatten(),
            Err(error) => return Read::Ended(self.give_up(error)),
        };
        let taken = self.progress() - before;
        let has_unread = || base.link().is_some_and(|link| link.channel.unread() > 0);
        if event.is_none() && self.rest.remaining() == 0 && (taken > 0 || has_unread()) {
            return Read::Ended(Ok(self.progress()));
        }
        if event.is_none() && stream.handover.is_leaving() {
            event = Some(Event::Look);
        } else if event.is_none() && !self.is_satisfied() {
            let will_wait = base.wait_limit(Direction::Receive, self.flags).is_some();
            event = on_path!(&mut stream.path, path => path.review_empty(base, meter, will_wait))
                .flatten();
        }
        let peeked = if is_peek { taken } else { 0 };
        let Some(event) = event else {
            return Read::Dry(peeked);
        };
        stream.run(event);
        match stream.handover.inflow() {
            Inflow::Kernel | Inflow::Returning | Inflow::Held => self.start_over_if_peeking(),
            // Bytes that were left in the queue by a dead partner are the last.
            _ if peeked > 0 && stream.view().partner.is_gone => Read::Ended(Ok(self.progress())),
            _ => Read::Dry(peeked),
        }
    }

    fn start_over_if_peeking(&mut self) -> Read {
        if self.has(libc::MSG_PEEK) {
            self.rest = self.whole;
        }
        Read::Again
    }

    #[inline(never)]
    fn read_kernel(&mut self, stream: &mut Stream) -> Read {
        let (kernel, flags) = (stream.base.kernel(), self.flags & libc::MSG_PEEK);
        // A call that has moved bytes takes those before an error, and leaves that to the next.
        let is_drained = || flags != 0 || !kernel.unread().is_ok_and(|len| len > 0);
        if self.progress() > 0 && stream.base.has_kernel_error() && is_drained() {
            return Read::Ended(Ok(self.progress()));
        }
        if self.progress() > 0 && flags == 0 && kernel.is_at_mark() {
            return Read::Ended(Ok(self.progress()));
        }
        // A refill by the parent takes the socket through an error that is not the stream's.
        if stream.heir.is_some() && kernel.unread() == Ok(0) {
            stream.look();
            return match stream.heir {
                Some(_) => Read::Dry(0),
                None => Read::Again,
            };
        }
        let is_switching = stream.handover.inflow() == Inflow::Switching;
        let (base, meter, rest) = (&stream.base, &stream.meter, &mut self.rest);
        let limited = is_switching.then(
            || on_path!(&stream.path, path => path.receive_before_ring(base, meter, rest, flags)),
        );
        let Some(received) =
            (limited.flatten()).unwrap_or_else(|| Some(rest.receive_from(kernel, flags)))
        else {
            stream.run(Event::Look);
            return Read::Again;
        };
        let may_meet_refill = |it: &Stream| it.heir.as_deref().is_some_and(Heir::is_input_frozen);
        let missing = |stream: &Stream| is_switching.then(|| stream.view().missing())?;
        match received {
            Ok(len @ 1..) if flags != 0 => {
                if self.rest.remaining() > 0 && missing(stream) > Some(len as u64) {
                    stream.recount();
                }
                let is_at_switch = self.rest.remaining() > 0 && missing(stream) == Some(len as u64);
                return match is_at_switch {
                    true => self.read_ring(stream),
                    false => Read::Dry(0),
                };
            }
            Ok(len @ 1..) => {
                stream.count_on_kernel(Direction::Receive, len);
                // A waiter that found the gap may have missed the bytes that closed it.
                if missing(stream) == Some(0)
                    && let Some(link) = stream.base.link().filter(|it| it.channel.unread() > 0)
                {
                    link.revise();
                }
            }
            Ok(0) | Err(Errno::AGAIN) if is_switching => {
                stream.recount();
                stream.run(Event::KernelDry);
            }
            _ => {}
        }
        let has_moved_on = is_switching && stream.handover.inflow() != Inflow::Switching;
        match received {
            Ok(_) if self.rest.remaining() == 0 => Read::Ended(Ok(self.progress())),
            Ok(0) | Err(Errno::AGAIN) if has_moved_on => Read::Again,
            // The partner's last bytes or word may still be behind it.
            Ok(0) if is_switching && stream.view().partner.may_have_more() => {
                stream.run(Event::EndOfFile);
                match stream.handover.inflow() {
                    Inflow::Switching => Read::Dry(0),
                    _ => Read::Again,
                }
            }
            // It may be that of our own shutdown, or of a partner that has died.
            Ok(0) if stream.heir.is_some() || stream.handover.inflow() == Inflow::Returning => {
                stream.look();
                match stream.heir.is_some() || stream.handover.inflow() == Inflow::Returning {
                    true => Read::Dry(0),
                    false => Read::Again,
                }
            }
            Ok(0) => Read::Ended(Ok(self.progress())),
            Ok(_) => Read::Again,
            Err(Errno::AGAIN) => match missing(stream) {
                None => Read::Dry(0),
                // The partner has switched just now.
                Some(0) => Read::Again,
                // The ring is no use until the bytes before it have arrived.
                Some(_) => Read::Dry(usize::MAX),
            },
            // That refill has taken the bytes that were there just now.
            Err(Errno::CONNRESET | Errno::NOTCONN) if may_meet_refill(stream) => Read::Again,
            Err(error) => {
                if self.progress() > 0 && error == Errno::CONNRESET {
                    stream.base.set_error(PendingError::Held(error));
                }
                Read::Ended(self.give_up(error))
            }
        }
    }
}

impl Transfer for Receiving<'_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline]
    fn flags(&self) -> c_int {
        self.flags
    }

    #[inline]
    fn attempt(&mut self, socket: &mut Socket, may_delegate: bool) -> Attempt {
        let Socket::Stream(stream) = socket else {
            return Attempt::Delegate;
        };
        let attempt = self.read(stream, may_delegate);
        if let Some(report) = self.report
            && (self.progress() > 0 || matches!(attempt, Attempt::Finished(Ok(_))))
        {
            let peeked = self.progress() * usize::from(self.has(libc::MSG_PEEK));
            let time = |timestamps| Some((timestamps, stream.connection()?.time_of_read(peeked)?));
            report.set(Report {
                time: stream
                    .timestamps()
                    .filter(|_| self.progress() > 0)
                    .and_then(time),
                left: stream.base.reports_unread().then(|| stream.left_to_read()),
            });
        }
        attempt
    }

    #[inline]
    fn progress(&self) -> usize {
        self.whole.remaining() - self.rest.remaining()
    }
}
