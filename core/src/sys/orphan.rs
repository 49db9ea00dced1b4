//! Starting a program that is nobody's child, without a trace in this process.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use libc::{CLONE_VFORK, CLONE_VM, SIG_SETMASK};
use rustix::process;

use super::mapping::Mapping;
use super::raw::{input, syscall};
use super::signal::{self, SignalSet};
use super::{Errno, Result};

const STACK_BYTES: usize = 32 << 10;

struct Launch<'a> {
    path: &'a CStr,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    input: c_int,
    stack: *mut c_void,
}

/// Runs `path` in a session of its own, with `input` as its only descriptor and every signal blocked.
/// It shares our memory until its exec, so a large process copies nothing.
pub fn start(
    path: &CStr,
    arguments: &[&CStr],
    environment: &[&CStr],
    input: BorrowedFd<'_>,
) -> Result<()> {
    let stacks = Mapping::private(2 * STACK_BYTES)?;
    let top = |index: usize| {
        stacks
            .start()
            .as_ptr()
            .wrapping_add(index * STACK_BYTES)
            .cast()
    };
    let list = |words: &[&CStr]| {
        words
            .iter()
            .map(|word| word.as_ptr())
            .chain([ptr::null()])
            .collect()
    };
    let launch = Launch {
        path,
        arguments: list(arguments),
        environment: list(environment),
        input: input.as_raw_fd(),
        stack: top(1),
    };
    let adopts_orphans = process::child_subreaper()?;
    process::set_child_subreaper(None)?;
    let usual_mask = signal::change_mask(SIG_SETMASK, SignalSet::MAX);
    // With no signal at its end, the program's own waits do not see the go-between.
    // SAFETY: we are suspended until it ends, and it touches nothing but `launch` and its stack.
    let started = unsafe { clone(go_between, top(2), libc::CLONE_FILES, &launch) }.map(|pid| {
        // SAFETY: it asks for no status.
        let _ = unsafe { syscall(libc::SYS_wait4, [pid, 0, libc::__WCLONE as usize]) };
    });
    signal::change_mask(SIG_SETMASK, usual_mask);
    process::set_child_subreaper(adopts_orphans)?;
    started
}

/// A vfork onto another stack. libc's would come back through our hooks.
///
/// # Safety
/// `stack` must be the aligned top of an unused stack, and `run` must make only system calls.
unsafe fn clone(
    run: extern "C" fn(&Launch<'_>),
    stack: *mut c_void,
    flags: c_int,
    launch: &Launch<'_>,
) -> Result<usize> {
    let returned: isize;
    // SAFETY: the child leaves by exit, and the parent has only the kernel's registers changed.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r13",
            "call r12",
            "mov eax, {exit}",
            "xor edi, edi",
            "syscall",
            "ud2",
            "2:",
            exit = const libc::SYS_exit,
            inlateout("rax") libc::SYS_clone => returned,
            in("rdi") (CLONE_VM | CLONE_VFORK | flags) as usize,
            in("rsi") stack,
            in("r12") run,
            in("r13") launch,
            out("rcx") _,
            out("r11") _,
        );
    }
    usize::try_from(returned).map_err(|_| Errno::from_raw_os_error(-returned as i32))
}

extern "C" fn go_between(launch: &Launch<'_>) {
    // SAFETY: as in `start`.
    let _ = unsafe { clone(execute, launch.stack, libc::SIGCHLD, launch) };
}

extern "C" fn execute(launch: &Launch<'_>) {
    let strings = [
        input(launch.path),
        input(&launch.arguments[..]),
        input(&launch.environment[..]),
    ];
    // SAFETY: these change only this process's own descriptors and session, and the lists end with null.
    unsafe {
        let _ = syscall(libc::SYS_setsid, []);
        let _ = syscall(libc::SYS_dup2, [launch.input as usize, 0]);
        let _ = syscall(libc::SYS_fcntl, [0, libc::F_SETFD as usize, 0]);
        // A reader of the program's output, say, waits until every copy of the pipe is closed.
        if syscall(libc::SYS_close_range, [1, c_int::MAX as usize, 0]).is_err() {
            return;
        }
        let _ = syscall(libc::SYS_execve, strings);
    }
}
