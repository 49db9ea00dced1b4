//! The reporter that `accel run` leaves beside the program.

use std::ffi::c_int;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io, ptr};

use rustix::process;

/// Run anew, it shows under a name of its own, and nothing is preloaded into it.
pub fn command(subcommand: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg0("accel").arg(subcommand);
    command.env_clear().current_dir("/");
    Ok(command)
}

/// Starts `command` as an orphan, without waiting for its exec.
pub fn start(mut command: Command, input: OwnedFd) -> io::Result<()> {
    let adopts_orphans = process::child_subreaper()?;
    process::set_child_subreaper(None)?;
    // With no signal at its end, the go-between leaves no SIGCHLD pending for the program.
    let go_between = fork(0);
    if let Ok(0) = go_between {
        if let Ok(0) = fork(libc::SIGCHLD) {
            let _ = process::setsid();
            let _ = command.stdin(input).exec();
        }
        // SAFETY: it ends this copy without running anything of the original's.
        unsafe { libc::_exit(0) };
    }
    let reaped = go_between.map(|pid| {
        // SAFETY: no status is asked for.
        unsafe { libc::waitpid(pid, ptr::null_mut(), libc::__WALL) };
    });
    process::set_child_subreaper(adopts_orphans)?;
    reaped
}

fn fork(signal_at_end: c_int) -> io::Result<libc::pid_t> {
    let signal = i64::from(signal_at_end);
    // SAFETY: with no flags and no stack this is a fork, and this process has one thread.
    match unsafe { libc::syscall(libc::SYS_clone, signal, 0i64, 0i64, 0i64, 0i64) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid as libc::pid_t),
    }
}

/// A service manager signals all of a service's processes at once.
pub fn ignore_requests_to_end() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: no handler is involved.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
