//! Start-up, fork, exec and exit.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::pid_t;
use sockaccel_core::call::{credentials, fork, passing, process};
use sockaccel_core::fd::table;
use sockaccel_core::socket::children;
use sockaccel_core::sys::hook_guard::{HookGuard, errno, is_vfork_child, set_errno};
use sockaccel_core::sys::{fault_guard, proc, side_stack};

use crate::abi::note;
use crate::guest;
use crate::hook::unhooked;

pub extern "C" fn start() {
    crate::table::look_up_all();
    register_fork_handlers(|| 0);
    in_every_program(|_| crate::neighbours::survey(crate::table::all()));
    in_every_program(process::start);
    in_every_program(passing::adopt_inherited);
}

/// It keeps to the code that `start-up.ld` gathers, until there is a side stack.
#[inline(never)]
fn in_every_program(work: fn(&HookGuard)) {
    unhooked(&|| match side_stack::is_enabled() {
        true => _ = note(work),
        false => _ = HookGuard::enter().map(|guard| work(&guard)),
    });
}

/// Ours go in before any others, so that they run innermost: the others may use sockets, or wait
/// for a thread that does. Unlike a hook, handlers see every fork within libc.
pub fn register_fork_handlers(real: impl Fn() -> c_int) -> c_int {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    extern "C" fn prepare() {
        unhooked(&fork::before_fork);
    }
    extern "C" fn parent() {
        unhooked(&fork::after_fork_in_parent);
    }
    extern "C" fn child() {
        unhooked(&fork::after_fork_in_child);
    }
    if !REGISTERED.swap(true, Ordering::Relaxed) {
        // SAFETY: they are functions of a library that is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
    }
    real()
}

pub extern "C" fn exiting() {
    in_every_program(process::exiting);
}

pub fn exit(real: impl Fn()) {
    leave_vfork();
    exiting();
    real();
}

pub fn fork(real: impl Fn() -> pid_t) -> pid_t {
    let announced = || {
        let _announced = note(sockaccel_core::sys::program_heap::announce_fork);
        real()
    };
    guest::with_room(announced, |pid| pid < 0 && errno() == libc::EAGAIN)
}

/// The parent ends inside libc, where no hook sees it.
pub fn daemon(real: impl Fn() -> c_int) -> c_int {
    note(process::vanishing);
    fork(real)
}

pub fn fork_without_handlers(real: impl Fn() -> pid_t) -> pid_t {
    fork::before_fork();
    let (pid, error) = (real(), errno());
    match pid {
        0 => fork::after_fork_in_child(),
        _ => fork::after_fork_in_parent(),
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

/// A child that runs none of our handlers is treated as another program.
pub fn clone_unseen(flags: c_int, real: impl Fn() -> pid_t) -> pid_t {
    const AS_VFORK: c_int = libc::CLONE_VM | libc::CLONE_VFORK;
    if flags & AS_VFORK == AS_VFORK {
        before_vfork();
    } else if flags & libc::CLONE_THREAD == 0 {
        note(process::spawning_unseen);
    }
    real()
}

/// # Safety
/// Until we have a descriptor, a fault is not caught, and `flags` must be null or readable.
pub unsafe fn clone3(flags: *const u64, real: impl Fn() -> pid_t) -> pid_t {
    if flags.is_null() || table::highest_known() >= 0 && !fault_guard::can_read(flags, 1) {
        return real();
    }
    // SAFETY: it is readable.
    clone_unseen(unsafe { *flags } as c_int, real)
}

pub fn before_vfork() {
    note(process::vforking);
}

fn leave_vfork() {
    if let Some(guard) = &is_vfork_child().then(HookGuard::enter_anywhere).flatten() {
        side_stack::run(guard, || children::name_vfork_child(guard));
    }
}

pub fn exec<R>(real: impl Fn() -> R) -> R {
    leave_vfork();
    note(process::replacing_program);
    let refusal = fault_guard::aside(real);
    note(process::exec_failed);
    refusal
}

pub fn before_exec() {
    leave_vfork();
    note(process::replacing_program);
    fault_guard::step_aside();
}

/// # Safety
/// `real` must write the child's pid, if `pid` is not null.
pub unsafe fn spawn(pid: *const pid_t, real: impl Fn() -> c_int) -> c_int {
    note(process::spawning);
    let error = fault_guard::aside(|| guest::with_task(real));
    // A child whose pid we are not told counts as running for ever.
    if error != 0 || !pid.is_null() {
        // SAFETY: libc has just written it.
        note(|guard| children::settled(guard, (error == 0).then(|| unsafe { *pid })));
    }
    error
}

/// Before glibc 2.39 there is no real function, but a program that looks for one finds ours. So
/// `spawn_by_pid` does the work there.
///
/// # Safety
/// `pidfd` must be null, or writable and where `real` writes the descriptor.
pub unsafe fn spawn_with_pidfd(
    pidfd: *mut c_int,
    real: impl Fn() -> c_int,
    spawn_by_pid: impl Fn(&mut pid_t) -> c_int,
) -> c_int {
    const ABSENT: c_int = -1;
    note(process::spawning);
    let (mut error, mut pid) = (fault_guard::aside(real), 0);
    // SAFETY: the program passes room for a descriptor, or null.
    let pidfd = unsafe { pidfd.as_mut() };
    if error == ABSENT {
        error = spawn_by_pid(&mut pid);
        if let Some(pidfd) = pidfd.filter(|_| error == 0) {
            error = open_pidfd(pid, pidfd);
        }
    } else if error == 0 {
        // A child whose pid we are not told counts as running for ever.
        match pidfd.and_then(|pidfd| note(|_| proc::pid_of(*pidfd))?) {
            Some(found) => pid = found,
            None => return 0,
        }
    }
    note(|guard| children::settled(guard, (error == 0).then_some(pid)));
    error
}

/// Returns an error number. A spawn that fails leaves no child.
fn open_pidfd(child: pid_t, pidfd: &mut c_int) -> c_int {
    // SAFETY: these take numbers or null, and the child is ours and has not been waited for.
    unsafe {
        if let opened @ 0.. = libc::syscall(libc::SYS_pidfd_open, child, 0) {
            *pidfd = opened as c_int;
            return 0;
        }
        let error = errno();
        if error != libc::ESRCH {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
        error
    }
}

pub fn system(real: impl Fn() -> c_int) -> c_int {
    note(process::spawning);
    fault_guard::aside(|| reap(real))
}

pub fn popen(real: impl Fn() -> *mut libc::FILE) -> *mut libc::FILE {
    note(process::spawning);
    let stream = fault_guard::aside(real);
    if stream.is_null() {
        reap(|| 0);
    }
    stream
}

/// Makes a call that waits for the end of a child.
pub fn reap(real: impl Fn() -> c_int) -> c_int {
    let status = real();
    note(|guard| children::settled(guard, None));
    status
}

pub fn change_user(users: &[libc::uid_t], real: impl Fn() -> c_int) -> c_int {
    // The largest means no change.
    if users
        .iter()
        .any(|user| (1..libc::uid_t::MAX).contains(user))
    {
        note(credentials::provide_queue_pairs);
    }
    change_credentials(real)
}

pub fn change_root(real: impl Fn() -> c_int) -> c_int {
    note(credentials::changing_root);
    real()
}

pub fn change_credentials(real: impl Fn() -> c_int) -> c_int {
    let change = note(credentials::begin_change);
    let returned = real();
    change.and_then(|change| note(|guard| credentials::end_change(guard, change)));
    returned
}
