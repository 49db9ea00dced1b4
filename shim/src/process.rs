//! Start-up, fork, exec, exit and signal handlers.

use std::ffi::c_int;

use libc::{pid_t, sighandler_t};
use sockaccel_core::socket::process::{self, Subcommand};
use sockaccel_core::sys::critical::{errno, set_errno};
use sockaccel_core::sys::signal::{self, ProgramHandler};

use crate::abi::{note, then_note};

pub extern "C" fn start() {
    extern "C" fn prepare() {
        process::before_fork();
    }
    extern "C" fn parent() {
        process::after_fork_in_parent();
    }
    extern "C" fn child() {
        process::after_fork_in_child();
    }
    crate::table::look_up_all();
    // Handlers also see the forks within libc, such as daemon's.
    // SAFETY: they are functions of a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
    note(process::start);
}

pub extern "C" fn exiting() {
    note(process::exiting);
}

pub fn exit(real: impl Fn()) {
    exiting();
    real();
}

pub fn fork_without_handlers(real: impl Fn() -> pid_t) -> pid_t {
    process::before_fork();
    let (pid, error) = (real(), errno());
    match pid {
        0 => process::after_fork_in_child(),
        _ => process::after_fork_in_parent(),
    }
    set_errno(error);
    pid
}

pub fn clone(flags: c_int, stack: usize, real: impl Fn() -> pid_t) -> pid_t {
    let is_fork = flags & (libc::CLONE_VM | libc::CLONE_FILES) == 0 && stack == 0;
    if is_fork {
        fork_without_handlers(real)
    } else {
        real()
    }
}

pub fn before_vfork() {
    note(|critical| {
        process::spawning(critical);
        critical.expect_vfork();
    });
}

pub fn exec<R>(real: impl Fn() -> R) -> R {
    note(process::replacing_program);
    real()
}

pub fn spawn<R>(real: impl Fn() -> R) -> R {
    note(process::spawning);
    real()
}

pub fn system(real: impl Fn() -> c_int) -> c_int {
    let _running = note(Subcommand::start);
    real()
}

pub fn set_up_io_uring(real: impl Fn() -> c_int) -> c_int {
    then_note(real(), |critical, _| process::uses_io_uring(critical))
}

pub unsafe fn set_action(
    number: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
    real: impl Fn() -> c_int,
) -> c_int {
    let previous = ProgramHandler::of(number);
    let returned = real();
    if returned == 0 {
        // SAFETY: libc has just written it, unless it is null.
        if let Some(old) = unsafe { old.as_mut() } {
            previous.disguise_action(old);
        }
        if !new.is_null() {
            signal::intercept(number);
        }
    }
    returned
}

pub fn set_handler(number: c_int, real: impl Fn() -> sighandler_t) -> sighandler_t {
    let previous = ProgramHandler::of(number);
    let returned = real();
    if returned != libc::SIG_ERR {
        signal::intercept(number);
    }
    previous.disguise(returned)
}
