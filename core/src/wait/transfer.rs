//! Sends and receives from start to end: on the ring, on the kernel, and waiting in between.

use std::ffi::c_int;
use std::os::fd::RawFd;

use super::habits::Habits;
use super::linger;
use super::waiter::{LONGEST_NAP, Timeout, wait};
use super::watch_list::WatchList;
use crate::service;
use crate::socket::{Attempt, Blocked, Direction, InKernel, Locked, Socket, Transfer, table};
use crate::sys::hook_guard::HookGuard;
use crate::sys::{Errno, Result, panic, poll};

/// These calls move no bytes of the stream.
const NOT_CONSUMING: c_int = libc::MSG_PEEK | libc::MSG_ERRQUEUE;

/// Two words, since copying a larger one just after it was written stalls the processor.
enum Outcome {
    Moved(usize),
    Failed(Errno),
    Delegated,
    /// A handler has to run, and the call then starts over.
    Restart,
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
                let outcome = panic::contain(|| drive(guard, fd, &mut transfer, &mut in_kernel))
                    .unwrap_or_else(|| after_panic(fd, &transfer, &mut has_panicked));
                service::start_if_wanted(guard, &crate::socket::process::DUTIES);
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

/// Makes `call`, which only the kernel serves and which returns how many bytes it moved.
pub fn run_on_kernel(
    fd: RawFd,
    direction: Direction,
    flags: c_int,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let mut in_kernel = None;
    if let Some(_guard) = HookGuard::enter() {
        in_kernel = table::socket(fd).and_then(|socket| make_way(socket, direction, flags));
    }
    delegate(in_kernel, flags, call)
}

/// Keeps for the next receive an error that a batch cannot return, as Linux does.
pub fn keep_error(fd: RawFd, error: Errno) {
    if let Some(_guard) =
        HookGuard::enter().filter(|_| error != Errno::AGAIN && error != Errno::INTR)
        && let Some(mut socket) = table::socket(fd)
    {
        socket.kept_error = Some(error);
    }
}

fn make_way(socket: Locked<Socket>, direction: Direction, flags: c_int) -> Option<InKernel> {
    let mut socket = socket.make_way(direction, flags)?;
    Some(InKernel::new(&mut socket, direction))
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
    let Some(mut socket) = table::socket(fd) else {
        return Outcome::Delegated;
    };
    socket.rhythm.note_call(guard, T::DIRECTION);
    let has_lingered = std::mem::take(&mut socket.rhythm.has_lingered);
    let mut timeout: Option<Timeout> = None;
    let outcome = loop {
        T::begin(&mut socket);
        // After a wait, the program's call might reach another file, or wait its full time again.
        let may_delegate = timeout.is_none_or(|timeout| {
            // poll cannot wait for more than a peek has seen, so only the kernel's own call can.
            let is_peek = transfer.flags() & libc::MSG_PEEK != 0;
            (is_peek || !timeout.is_finite()) && socket.has_descriptor(fd)
        });
        let peeked = match transfer.attempt(&mut socket, may_delegate) {
            Attempt::Finished(result) => break Outcome::from(result),
            Attempt::Unready(peeked) => peeked,
            _ if timeout.is_some() && guard.is_interrupted() => {
                break interrupt(guard, transfer, timeout);
            }
            Attempt::Delegate => {
                *in_kernel = Some(InKernel::new(&mut socket, T::DIRECTION));
                break Outcome::Delegated;
            }
            Attempt::Unserved => {
                *in_kernel = make_way(socket, T::DIRECTION, transfer.flags());
                return Outcome::Delegated;
            }
        };
        let may_linger = T::DIRECTION == Direction::Receive && timeout.is_none() && peeked == 0;
        let timeout = match &mut timeout {
            Some(timeout) => timeout,
            None => match socket.patience(T::DIRECTION, transfer.flags()) {
                Some(limit) => timeout.insert(Timeout::of_transfer(limit)),
                None => break Outcome::from(transfer.give_up(Errno::AGAIN)),
            },
        };
        if may_linger && !has_lingered && linger::until_arrival(guard, &mut socket) {
            continue;
        }
        let mut list = WatchList::default();
        if T::DIRECTION == Direction::Receive && Habits::of_thread().pace.expects_short_sleep() {
            list.napping_link = socket.napping_link(LONGEST_NAP);
        }
        let entry = poll::entry(socket.kernel().0, T::DIRECTION.events());
        match socket.any_link() {
            Some(link) => list.add_borrowed(entry, link, peeked),
            None => list.add(entry),
        }
        let (blocked, unlocked) = (Blocked::new(&mut socket, T::DIRECTION), socket);
        drop(unlocked);
        let woken = wait(guard, &mut list, timeout);
        let Some(resumed) = blocked.resume() else {
            return Outcome::from(transfer.give_up(Errno::BADF));
        };
        socket = resumed;
        match woken {
            Ok(()) => {}
            // libc's own signals end a sleep too, and they restart calls.
            Err(Errno::INTR) if !guard.is_interrupted() && !timeout.is_finite() => {}
            Err(Errno::INTR) => break interrupt(guard, transfer, Some(*timeout)),
            Err(Errno::TIMEDOUT) => break Outcome::from(transfer.give_up(Errno::AGAIN)),
            Err(error) => break Outcome::from(transfer.give_up(error)),
        }
    };
    if let Outcome::Failed(error) = outcome {
        socket.count_failure(T::DIRECTION, error);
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
