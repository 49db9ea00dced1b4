//! Sends and receives from start to end: on the ring, on the kernel, and waiting in between.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::time::Duration;

use super::descriptors;
use super::duties::DUTIES;
use crate::fd::{self, Direction, Locked, table};
use crate::handover::{PendingError, Release, Unread};
use crate::service;
use crate::socket::{self, Attempt, Blocked, InKernel, SOCKET_AT, Socket, Transfer};
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::{self, Errno, Result, panic, poll, side_stack};
use crate::wait::{self, Timeout, WatchList, locked_spin};

/// These calls move no bytes of the stream.
const NOT_CONSUMING: c_int = libc::MSG_PEEK | libc::MSG_ERRQUEUE;

const LATE_PARTNER_GAP: Duration = Duration::from_millis(2);

/// Two words, since copying a larger one just after it was written stalls the processor.
enum Outcome {
    Moved(usize),
    Failed(Errno),
    Delegated,
    /// A handler has to run, and the call then starts over.
    Restart,
}

/// What a call does with the socket unlocked, other than to wait for it to be ready.
enum Errand {
    Pause(Duration),
    Fetch,
}

impl From<Result<usize>> for Outcome {
    #[inline]
    fn from(result: Result<usize>) -> Self {
        result.map_or_else(Self::Failed, Self::Moved)
    }
}

/// Carries out `transfer` on `fd`, or has `call`, the program's own, do it on the kernel.
#[inline]
pub fn run<T: Transfer>(
    fd: RawFd,
    mut transfer: T,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let (mut has_panicked, mut in_kernel) = (false, None);
    loop {
        let outcome = match &HookGuard::enter() {
            Some(guard) => {
                poll::pthread_testcancel();
                let outcome = side_stack::run(guard, || {
                    panic::contain(|| drive(guard, fd, &mut transfer, &mut in_kernel))
                })
                .unwrap_or_else(|| after_panic(fd, &transfer, &mut has_panicked));
                service::start_if_wanted(guard, &DUTIES);
                if !matches!(outcome, Outcome::Moved(_)) {
                    service::relieve_if_starved();
                }
                outcome
            }
            None => Outcome::Delegated,
        };
        match outcome {
            Outcome::Moved(len) => return Ok(len),
            Outcome::Failed(error) => return Err(error),
            Outcome::Delegated => return delegate(in_kernel, transfer.flags(), call),
            Outcome::Restart => {}
        }
    }
}

/// Bytes that have moved must not move again. A call that has moved none gets one more try.
#[cold]
fn after_panic<T: Transfer>(fd: RawFd, transfer: &T, has_panicked: &mut bool) -> Outcome {
    // A datagram may have left uncounted, and no reset would keep it from arriving twice.
    if T::DIRECTION == Direction::Send && table::is_udp(fd) {
        return Outcome::from(transfer.give_up(Errno::NOBUFS));
    }
    match transfer.give_up(Errno::IO) {
        Err(_) if !std::mem::replace(has_panicked, true) => Outcome::Restart,
        result => Outcome::from(result),
    }
}

/// Makes `call`, which for this `cause` only the kernel serves. It returns how many bytes it moved.
pub fn run_on_kernel(
    fd: RawFd,
    direction: Direction,
    flags: c_int,
    cause: &'static str,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let mut in_kernel = None;
    while let Some(guard) = HookGuard::enter() {
        let make = || {
            socket::in_use(fd).map_or(Ok(None), |mut socket| {
                let cause = socket::unserved_flag(flags).unwrap_or(cause);
                socket.base().status.blame(Reason::UnservedCall, cause);
                make_way(&guard, socket, direction, flags)
            })
        };
        match side_stack::run(&guard, make) {
            Err(Errno::RESTART) => continue,
            made => in_kernel = made?,
        }
        break;
    }
    delegate(in_kernel, flags, call)
}

/// Keeps for the next call an error that a batch cannot return, as Linux does.
pub fn keep_error(fd: RawFd, error: Errno) {
    if let Some(_guard) =
        HookGuard::enter().filter(|_| error != Errno::AGAIN && error != Errno::INTR)
        && let Some(mut socket) = SOCKET_AT.lock(fd)
    {
        socket.base().set_error(PendingError::Held(error));
    }
}

/// Clears the way for a call that only the kernel serves, unless it has an error to report. Fails
/// with ERESTART if a handler has to run first.
fn make_way(
    guard: &HookGuard,
    mut socket: Locked<Socket>,
    direction: Direction,
    flags: c_int,
) -> Result<Option<InKernel>> {
    let release = match direction {
        Direction::Receive => Release::for_now(Reason::UnservedCall, Unread::HandOver),
        // A datagram may be left corked. The reader's byte totals skip an urgent byte, so they
        // never agree again.
        _ if matches!(*socket, Socket::Datagram(_))
            || flags & (libc::MSG_OOB | libc::MSG_FASTOPEN) != 0 =>
        {
            Release::for_good(Reason::UnservedCall, Unread::Keep)
        }
        Direction::Send => Release::for_now(Reason::UnservedCall, Unread::Keep),
    };
    let is_settled = socket.base().is_kernel_only() && !socket.base().is_borrowed();
    if !is_settled {
        let Some(settled) = descriptors::give_back(socket, release) else {
            return Ok(None);
        };
        socket = settled;
    }
    let is_aside =
        direction == Direction::Receive && flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0;
    if direction == Direction::Receive && !is_aside {
        socket = await_late_partner(guard, socket, flags)?;
    }
    match (!is_aside).then(|| socket.take_error(direction)).flatten() {
        Some(error) => Err(error),
        None => Ok(Some(InKernel::new(&mut socket, Some(direction)))),
    }
}

/// A receive on the kernel socket could meet the partner's death before its bytes.
fn await_late_partner(
    guard: &HookGuard,
    mut socket: Locked<Socket>,
    flags: c_int,
) -> Result<Locked<Socket>> {
    let began = Moment::now();
    while matches!(&*socket, Socket::Stream(stream) if stream.awaits_partner()) {
        match socket.base().wait_limit(Direction::Receive, flags) {
            Some(None) if guard.is_interrupted() && guard.may_restart() => {
                return Err(Errno::RESTART);
            }
            Some(_) if guard.is_interrupted() => return Err(Errno::INTR),
            Some(limit) if limit.is_none_or(|limit| began.elapsed() < limit) => {}
            _ => return Err(Errno::AGAIN),
        }
        socket = fd::pause(socket, LATE_PARTNER_GAP).ok_or(Errno::BADF)?;
        poll::pthread_testcancel();
        socket.look();
    }
    Ok(socket)
}

#[inline]
fn delegate(
    in_kernel: Option<InKernel>,
    flags: c_int,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let result = call();
    if let Some(in_kernel) = in_kernel {
        in_kernel.finish(result.map(|len| if flags & NOT_CONSUMING == 0 { len } else { 0 }));
    }
    result
}

/// A call that is delegated may leave `in_kernel`, to be finished afterwards.
#[inline]
fn drive<T: Transfer>(
    guard: &HookGuard,
    fd: RawFd,
    transfer: &mut T,
    in_kernel: &mut Option<InKernel>,
) -> Outcome {
    let Some(mut socket) = socket::in_use(fd) else {
        return Outcome::Delegated;
    };
    socket.base().note_call(guard, T::DIRECTION);
    let has_spun = std::mem::take(&mut socket.base().hints.has_spun);
    let (mut timeout, mut may_delegate): (Option<Timeout>, _) = (None, true);
    let mut timed_progress = 0;
    let outcome = loop {
        let (peeked, errand) = match transfer.attempt(&mut socket, may_delegate) {
            Attempt::Finished(result) => break Outcome::from(result),
            Attempt::Unready(peeked) => (peeked, None),
            Attempt::Pause(time) => (0, Some(Errand::Pause(time))),
            Attempt::Fetch => (0, Some(Errand::Fetch)),
            Attempt::Delegate
                if T::DIRECTION == Direction::Receive
                    && socket.base().would_miss_borrow(transfer.flags()) =>
            {
                (0, None)
            }
            _ if timeout.is_some() && guard.is_interrupted() => {
                break interrupt(guard, transfer, timeout);
            }
            Attempt::Delegate => {
                *in_kernel = Some(InKernel::new(&mut socket, Some(T::DIRECTION)));
                break Outcome::Delegated;
            }
            // The number may mean another file by now.
            Attempt::Unserved if !socket.base().descriptors.contains(&fd) => {
                break Outcome::from(transfer.give_up(Errno::BADF));
            }
            Attempt::Unserved => {
                match make_way(guard, socket, T::DIRECTION, transfer.flags()) {
                    Ok(made) => *in_kernel = made,
                    Err(Errno::RESTART) => return Outcome::Restart,
                    Err(error) => return Outcome::Failed(error),
                }
                return Outcome::Delegated;
            }
        };
        let (blocked, woken) = if let Some(errand) = errand {
            transfer.before_wait();
            let blocked = Blocked::new(socket, T::DIRECTION);
            match errand {
                Errand::Pause(time) => sys::pause(time),
                Errand::Fetch => transfer.fetch(),
            }
            // A long transfer may never wait.
            match matches!(errand, Errand::Fetch)
                && transfer.progress() > 0
                && guard.is_interrupted()
            {
                true => (blocked, Err(Errno::INTR)),
                false => (blocked, Ok(())),
            }
        } else {
            let may_spin = T::DIRECTION == Direction::Receive && timeout.is_none() && peeked == 0;
            if T::TIMES_EACH_STEP && transfer.progress() > timed_progress {
                (timeout, timed_progress) = (None, transfer.progress());
            }
            let timeout = match &mut timeout {
                Some(timeout) => timeout,
                None => match socket.base().wait_limit(T::DIRECTION, transfer.flags()) {
                    Some(limit) => timeout.insert(Timeout::of_transfer(limit)),
                    None => break Outcome::from(transfer.give_up(Errno::AGAIN)),
                },
            };
            if may_spin && !has_spun && locked_spin::until_arrival(guard, &mut socket) {
                continue;
            }
            transfer.before_wait();
            let mut list = WatchList::of_transfer(guard, &mut socket, T::DIRECTION, peeked);
            let blocked = Blocked::new(socket, T::DIRECTION);
            (blocked, wait::wait(guard, &mut list, timeout))
        };
        let Some(resumed) = blocked.resume() else {
            return Outcome::from(transfer.give_up(Errno::BADF));
        };
        socket = resumed;
        // The program's own call might now reach another file, or wait its full time again. But
        // poll cannot wait for more than a peek has seen.
        let has_limit = timeout.is_some_and(|timeout| timeout.is_finite());
        let waits_here = T::DIRECTION == Direction::Receive && socket.base().is_hurried();
        may_delegate = (transfer.flags() & libc::MSG_PEEK != 0 || !has_limit || waits_here)
            && socket.base().descriptors.contains(&fd);
        match woken {
            Ok(()) => {}
            // libc's own signals end a sleep too, and they restart calls.
            Err(Errno::INTR) if !guard.is_interrupted() && !has_limit => {}
            Err(Errno::INTR) => break interrupt(guard, transfer, timeout),
            Err(Errno::TIMEDOUT) => break Outcome::from(transfer.give_up(Errno::AGAIN)),
            Err(error) => break Outcome::from(transfer.give_up(error)),
        }
    };
    if let Outcome::Failed(error) = outcome {
        socket.base().count_failure(T::DIRECTION, error);
    }
    Blocked::release(socket);
    outcome
}

/// As on Linux, a call with a time limit is never restarted.
#[cold]
fn interrupt(guard: &HookGuard, transfer: &impl Transfer, timeout: Option<Timeout>) -> Outcome {
    match transfer.give_up(Errno::INTR) {
        Err(_) if guard.may_restart() && timeout.is_none_or(|timeout| !timeout.is_finite()) => {
            Outcome::Restart
        }
        result => Outcome::from(result),
    }
}
