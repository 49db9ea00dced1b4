//! poll and select over borrowed and kernel descriptors together.

use std::cell::Cell;

use smallvec::SmallVec;

use super::duties::DUTIES;
use crate::epoll;
use crate::fd::{Direction, table};
use crate::service;
use crate::shm::Doorbell;
use crate::socket::{self, InKernel};
use crate::sys::hook_guard::HookGuard;
use crate::sys::poll::{self, Events, PollFd, READABLE, WRITABLE};
use crate::sys::{Errno, Result, side_stack};
use crate::wait::{Awaited, Timeout, WatchList, conclude, wait};

/// The descriptors of one call, in the form that the program gave them.
pub trait Question {
    /// Cheaply rules out most calls that concern none of our descriptors.
    fn names_known_descriptor(&self) -> bool;

    fn entries(&self) -> impl Iterator<Item = PollFd>;

    /// Takes the results, in the order of the entries, and returns the call's count.
    fn answer(&mut self, results: &[PollFd]) -> Result<usize>;

    /// Called last, while it may still free memory.
    fn finish(&mut self, _timed_out: bool) {}
}

impl Question for &[Cell<PollFd>] {
    #[inline]
    fn names_known_descriptor(&self) -> bool {
        self.iter().any(|entry| table::is_known(entry.get().fd))
    }

    #[inline]
    fn entries(&self) -> impl Iterator<Item = PollFd> {
        self.iter().map(Cell::get)
    }

    #[inline]
    fn answer(&mut self, results: &[PollFd]) -> Result<usize> {
        for (entry, result) in self.iter().zip(results) {
            entry.update(|asked| PollFd {
                revents: result.revents,
                ..asked
            });
        }
        Ok(results.iter().filter(|result| result.revents != 0).count())
    }
}

/// The sockets that a thread waits on through the kernel alone.
type Readers = SmallVec<[InKernel; 4]>;

/// Frees its list where no signal handler can interrupt the allocator.
struct Delegation(Readers);

impl Drop for Delegation {
    fn drop(&mut self) {
        let _guard = HookGuard::enter_anywhere();
        self.0 = Readers::new();
    }
}

/// Answers `question`, or has `call`, the program's own, do it if it names no borrowed flow and no set.
#[inline]
pub fn run<Q: Question>(
    question: &mut Q,
    timeout: &mut Timeout,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let is_ours = question.names_known_descriptor();
    let Some(guard) = is_ours.then(HookGuard::enter).flatten() else {
        return call();
    };
    poll::pthread_testcancel();
    let mut delegation = Delegation(Readers::new());
    let outcome = side_stack::run(&guard, || {
        let mut surveyed = survey(question);
        service::start_if_wanted(&guard, &DUTIES);
        if surveyed.0.is_for_kernel() {
            delegation.0 = surveyed.1;
            return None;
        }
        Some(wait_for_answer(&guard, question, &mut surveyed, timeout))
    });
    let Some(outcome) = outcome else {
        drop(guard);
        return call();
    };
    // It is empty, and entering again to drop it would cost instructions.
    std::mem::forget(delegation);
    question.finish(outcome == Err(Errno::TIMEDOUT));
    conclude(&guard, outcome)
}

#[inline]
fn wait_for_answer<Q: Question>(
    guard: &HookGuard,
    question: &mut Q,
    surveyed: &mut (WatchList, Readers),
    timeout: &mut Timeout,
) -> Result<usize> {
    loop {
        let list = &mut surveyed.0;
        list.gather();
        list.ask_kernel()?;
        let mut answer = |list: &mut WatchList| {
            (list.results().map(|results| question.answer(results))).transpose()
        };
        let mut count = answer(list)?;
        if count == Some(0) {
            list.is_poll = true;
            wait(guard, list, timeout)?;
            count = answer(list)?;
        }
        if let Some(count @ 1..) = count {
            return Ok(count);
        }
        *surveyed = survey(question);
    }
}

#[inline]
fn survey<Q: Question>(question: &Q) -> (WatchList, Readers) {
    let (mut list, mut readers) = (WatchList::default(), Readers::new());
    for entry in question.entries() {
        let mut socket = socket::in_use(entry.fd);
        if socket.as_ref().is_some_and(|socket| !socket.is_steady()) {
            socket = socket.and_then(socket::await_returning_bytes);
        }
        let Some(mut socket) = socket else {
            // A set is never anything but readable.
            if entry.events as Events & READABLE != 0
                && let Some(set) = epoll::control::as_inner(entry.fd)
            {
                list.watch_set(set);
            }
            list.add(entry);
            continue;
        };
        if Doorbell::are_scarce()
            && entry.events as Events & WRITABLE == 0
            && entry.events as Events & READABLE != 0
            && question.entries().nth(1).is_none()
        {
            list.allow_futex_wait(&mut socket);
        }
        let base = socket.base();
        base.note_wait(entry.events as Events);
        if base.may_have_error() {
            base.show_error();
        }
        match base.link() {
            Some(link) => list.add_borrowed(entry, link.clone(), 0),
            None => list.add(entry),
        }
        if !base.is_borrowed() && !base.is_kernel_only() {
            list.await_borrow(base.prospect());
            let is_reader = entry.events as Events & READABLE != 0;
            let direction = is_reader.then_some(Direction::Receive);
            readers.push(InKernel::new(&mut socket, direction));
        }
    }
    (list, readers)
}
