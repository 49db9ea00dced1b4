//! How the processes that hold one socket learn of each other: by byte-range locks on it.
//!
//! A process takes the user's lock when it first uses the socket, and a flow is borrowed only while
//! nobody else has that. Whoever has borrowed it also holds a driver's lock, whose offset and length
//! name its service thread and its socket, so that a newcomer can ask for a give-back.
//!
//! A holder that came by exec or SCM_RIGHTS may take no locks. So a **loan** or a **pass** marks the
//! socket for it, and stops every borrow until that holder has shown that it does, by removing the mark.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use rustix::process::{Pid, getpid};

use super::children;
use crate::service;
use crate::shm::ProcessToken;
use crate::shm::doorbell::random;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::{fork_family, lock, range_lock};

const USER: Range<i64> = 0..1;
/// Set for good once the socket has gone where its users take no locks.
const KERNEL_ONLY: Range<i64> = 1..2;
/// A byte for each kind of [`Loan`] and each pid. They are spaced, since locks that touch are merged.
const LOANS: Range<i64> = 4..1 << 25;
const PID_SPAN: i64 = 1 << 23;
const MOST_LOANS_AT_ONCE: usize = 256;
/// A byte for each pid, spaced likewise, set when that process changed the socket's registration in
/// an epoll set that a fork has shared. No other process knows the registration after that.
const EDITS: Range<i64> = 1 << 25..1 << 26;
/// A driver's lock starts at its process token and is one longer than the socket's number.
const DRIVERS: Range<i64> = 1 << 26..2 << ProcessToken::BITS;
/// Set while an error that a fork has copied is unreported.
const ERROR: Range<i64> = DRIVERS.end + 1..DRIVERS.end + 2;
/// Set from a borrow to its end. Unlike the driver's lock, it outlasts a death.
const BORROWED: Range<i64> = ERROR.end + 1..ERROR.end + 2;

/// Held by the guardian while it has the socket.
const GUARDED: Range<i64> = BORROWED.end + 1..BORROWED.end + 2;
/// Set while a partner on another host may not know that the driver's sending has left the kernel.
/// It would read what another holder writes in place of the ring's bytes. It outlasts a death too.
const UNHEARD: Range<i64> = GUARDED.end + 1..GUARDED.end + 2;
/// One of them is set by a holder that vouches for the marks: they account for every other holder.
const CONNECTED: Range<i64> = UNHEARD.end + 1..UNHEARD.end + 2;
const ACCEPTED: Range<i64> = CONNECTED.end + 1..CONNECTED.end + 2;
/// A random byte for each copy that SCM_RIGHTS has passed, in a span for the [`Leg`] that it was
/// sent on. So nobody can remove the pass of a holder that has merely relayed the socket.
const PASSES: Range<i64> = 1 << 62..(1 << 62) + (PASS_SPAN << u32::BITS);
const PASS_SPAN: i64 = 1 << 24;

/// A driver that has not answered in time is not waited for again until this much later.
const SLOWNESS_MEMORY: Duration = Duration::from_secs(1);

static EXEC_DUE: PerProcess<Mutex<Moment>> = PerProcess::new();
static SLOW_DRIVER: PerProcess<Mutex<Option<(ProcessToken, Moment)>>> = PerProcess::new();

/// Says whether `driver` is late, for this flow or lately for another.
pub(super) fn note_lateness(driver: ProcessToken, is_late: bool, now: Moment) -> bool {
    let mut slow = lock(SLOW_DRIVER.get());
    if is_late {
        *slow = Some((driver, now + SLOWNESS_MEMORY));
    }
    slow.is_some_and(|(known, until)| known == driver && now < until)
}

fn own_byte(from: i64) -> Range<i64> {
    let start = from + 2 * i64::from(getpid().as_raw_pid());
    start..start + 1
}

/// One direction between two Unix sockets, by the inode of either.
#[derive(Clone, Copy, Hash)]
pub enum Leg {
    To(u32),
    /// The other has no inode until it is accepted.
    From(u32),
}

/// The first answer is kept, for a process that loses sight of /proc.
pub fn pid_namespace() -> Option<u64> {
    static PID_NAMESPACE: PerProcess<OnceLock<Option<u64>>> = PerProcess::new();
    let inode = || Some(rustix::fs::stat(c"/proc/self/ns/pid").ok()?.st_ino);
    *PID_NAMESPACE.get().get_or_init(inode)
}

/// Loans name pids, so a receiver in another pid namespace must not find its pass.
fn passes_on(leg: Leg) -> Range<i64> {
    let span = FxBuildHasher.hash_one((leg, pid_namespace())) as u32;
    let start = PASSES.start + i64::from(span) * PASS_SPAN;
    start..start + PASS_SPAN
}

/// How a process has let another program have the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loan {
    /// It has become that program. This lasts until it ends.
    Exec,
    /// It has started one. This lasts until it or all its children have ended.
    Spawn,
    /// The same for any number of others. Only the lender can end it.
    FurtherSpawns,
}

impl Loan {
    fn byte(self, lender: Pid) -> Range<i64> {
        let start = LOANS.start + self as i64 * PID_SPAN + 2 * i64::from(lender.as_raw_pid());
        start..start + 1
    }
}

/// Keeps this process's [`Loan::Exec`] standing, since it may be about to become that program.
pub fn expect_exec(within: Duration) {
    *lock(EXEC_DUE.get()) = Moment::now() + within;
}

/// Whether the programs that a loan was made for have ended, or are this one.
fn is_repaid(loan: &Range<i64>) -> bool {
    let Some(pid) = Pid::from_raw(((loan.start - LOANS.start) % PID_SPAN / 2) as i32) else {
        return false;
    };
    match pid == getpid() {
        true if *loan == Loan::Exec.byte(pid) => Moment::now() >= *lock(EXEC_DUE.get()),
        true => !children::any_running(),
        // Nobody can tell whether one of several orphans takes no locks.
        false => *loan != Loan::FurtherSpawns.byte(pid) && !fork_family::is_alive(pid),
    }
}

/// Most programs that inherit a socket never look at it, or do so where no hook is. So the loan is
/// left to stand for such a program until it is about to borrow the flow itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Title {
    Own,
    /// With the parent whose [`Loan::Spawn`] is this process's to end.
    OnLoan(Option<Pid>),
}

impl Title {
    /// Ends the spawn's loan, for a holder that other marks now stand for, or that needs none.
    pub fn change_to(&mut self, title: Self, holders: Holders) {
        if let Self::OnLoan(Some(parent)) = std::mem::replace(self, title) {
            holders.end_loan(Loan::Spawn, parent);
        }
    }

    /// In a forked child.
    pub fn inherit(&mut self) {
        if *self != Self::Own {
            *self = Self::OnLoan(None);
        }
    }

    /// Stops every borrow: for good, or for as long as a program that has it on loan runs.
    pub fn mark_kernel_only(self, holders: Holders) {
        match self {
            Self::Own => holders.mark_kernel_only(),
            Self::OnLoan(_) => _ = holders.mark_loan(Loan::Exec),
        }
    }
}

/// Methods that take a lock say whether they got it.
#[derive(Clone, Copy)]
pub(super) struct Holders(pub KernelSocket);

impl Holders {
    pub fn lock_as_user(self) -> bool {
        range_lock::lock_for_process(self.0, USER).is_ok()
    }

    pub fn lock_as_driver(self, socket_number: usize) -> bool {
        let start = DRIVERS.start + ProcessToken::own().0 as i64;
        range_lock::lock_for_process(self.0, start..start + socket_number as i64 + 1).is_ok()
            && range_lock::lock_for_socket(self.0, BORROWED).is_ok()
    }

    pub fn unlock_as_driver(self) {
        range_lock::unlock_for_process(self.0, DRIVERS);
    }

    pub fn lock_as_guardian(self) -> crate::sys::Result<()> {
        range_lock::lock_for_process(self.0, GUARDED)
    }

    /// Whether a borrow that has no driver is the guardian's to end.
    pub fn awaits_guardian(self) -> bool {
        [BORROWED, GUARDED]
            .into_iter()
            .all(|range| self.has_mark(range))
    }

    /// Says whether there was one.
    pub fn take_borrow_mark(self) -> bool {
        self.take_mark(BORROWED)
    }

    pub fn mark_unheard_switch(self) -> bool {
        range_lock::lock_for_socket(self.0, UNHEARD).is_ok()
    }

    /// Says whether there was one.
    pub fn take_unheard_switch_mark(self) -> bool {
        self.take_mark(UNHEARD)
    }

    fn take_mark(self, range: Range<i64>) -> bool {
        self.has_mark(range.clone())
            .then(|| range_lock::unlock_for_socket(self.0, range))
            .is_some()
    }

    /// Asks another process that drives the flow to give it back, and names that.
    pub fn evict_driver(self) -> Option<ProcessToken> {
        let lock = range_lock::find_other(self.0, DRIVERS).ok()??;
        let token = ProcessToken((lock.start - DRIVERS.start) as u64);
        service::request(token, (lock.end - lock.start - 1) as usize);
        Some(token)
    }

    fn mark_kernel_only(self) {
        let _ = range_lock::lock_for_socket(self.0, KERNEL_ONLY);
    }

    fn has_mark(self, range: Range<i64>) -> bool {
        matches!(range_lock::find_other(self.0, range), Ok(Some(_)))
    }

    pub fn mark_loan(self, loan: Loan) -> bool {
        let loan = match loan {
            Loan::Spawn if self.has_loan(loan, getpid()) => Loan::FurtherSpawns,
            _ => loan,
        };
        range_lock::lock_for_socket(self.0, loan.byte(getpid())).is_ok()
    }

    pub fn has_loan(self, loan: Loan, lender: Pid) -> bool {
        self.has_mark(loan.byte(lender))
    }

    pub fn end_loan(self, loan: Loan, lender: Pid) {
        range_lock::unlock_for_socket(self.0, loan.byte(lender));
    }

    /// Lets later holders borrow, and tells them whether this end `has_connected`.
    pub fn vouch(self, has_connected: bool) {
        let _ =
            range_lock::lock_for_socket(self.0, if has_connected { CONNECTED } else { ACCEPTED });
    }

    pub fn disavow(self) {
        range_lock::unlock_for_socket(self.0, CONNECTED.start..ACCEPTED.end);
    }

    /// What [`Self::vouch`] was told.
    pub fn has_connected(self) -> Option<bool> {
        let mark = range_lock::find_other(self.0, CONNECTED.start..ACCEPTED.end).ok()??;
        Some(mark == CONNECTED)
    }

    pub fn mark_pass(self, leg: Leg) -> bool {
        let start = passes_on(leg).start + 2 * (random() % (PASS_SPAN as u64 / 2)) as i64;
        range_lock::lock_for_socket(self.0, start..start + 1).is_ok()
    }

    /// Says whether there was one.
    pub fn take_pass(self, names: &[Leg]) -> bool {
        let find = |&leg| range_lock::find_other(self.0, passes_on(leg)).ok()?;
        (names.iter().find_map(find))
            .map(|pass| range_lock::unlock_for_socket(self.0, pass))
            .is_some()
    }

    pub fn mark_edit(self) -> bool {
        range_lock::lock_for_socket(self.0, own_byte(EDITS.start + 1)).is_ok()
    }

    pub fn have_edited(self) -> bool {
        let own = own_byte(EDITS.start + 1);
        let is_marked = |range| range_lock::find_other(self.0, range) != Ok(None);
        is_marked(EDITS.start..own.start) || is_marked(own.end..EDITS.end)
    }

    pub fn share_error(self) -> bool {
        range_lock::lock_for_socket(self.0, ERROR).is_ok()
    }

    pub fn have_reported_error(self) -> bool {
        range_lock::find_other(self.0, ERROR) == Ok(None)
    }

    pub fn clear_error(self) {
        range_lock::unlock_for_socket(self.0, ERROR);
    }

    pub fn have_other_user(self) -> bool {
        range_lock::find_other(self.0, USER) != Ok(None)
    }

    pub fn check_sole_user(self) -> Result<(), Reason> {
        for _ in 0..MOST_LOANS_AT_ONCE {
            match range_lock::find_other(self.0, USER.start..LOANS.end) {
                // A receiver removes its pass before it first uses the socket, and then asks for it.
                Ok(None) if range_lock::find_other(self.0, PASSES) == Ok(None) => return Ok(()),
                Ok(Some(USER)) | Err(_) => return Err(Reason::SharedWithProcess),
                Ok(Some(loan)) if LOANS.contains(&loan.start) && is_repaid(&loan) => {
                    range_lock::unlock_for_socket(self.0, loan);
                }
                Ok(_) => return Err(Reason::HandedOver),
            }
        }
        Err(Reason::HandedOver)
    }
}
