//! Starting the guardian, and being it.

use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, io, ptr};

use anyhow::Context;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use sockaccel_core::config::{Settings, Verbs};
use sockaccel_core::ring::guardian::door::{self, Door};
use sockaccel_core::ring::guardian_server;

/// The door is standard input.
#[derive(clap::Args)]
pub struct Args {
    /// The interfaces on which to open AF_XDP sockets
    interfaces: Vec<String>,
}

/// Gives `program` a guardian, if it could use a NIC ring and we have privileges to keep for it.
pub fn start_if_useful(settings: &Settings, program: &mut Command) -> io::Result<()> {
    let may_use_verbs = || match settings.verbs {
        Verbs::Auto => Path::new("/dev/infiniband").exists(),
        Verbs::Off => false,
        Verbs::Only(_) => true,
    };
    let may_use_nic = settings.enable && (!settings.xdp.is_empty() || may_use_verbs());
    if !may_use_nic || !(capabilities(None)?.effective).contains(CapabilitySet::NET_ADMIN) {
        return Ok(());
    }
    // Run anew, it shows under a name of its own, and nothing is preloaded into it.
    let mut guardian = Command::new(env::current_exe()?);
    guardian
        .arg0("accel")
        .args(["guardian", "--"])
        .args(&settings.xdp);
    guardian.env_clear().current_dir("/");

    let (door, guardians_end) = Door::new()?;
    start_detached(guardian, guardians_end)?;
    program.env(door::VARIABLE, door.bequeath()?);
    Ok(())
}

/// Starts `command` as an orphan, without waiting for its exec.
pub fn start_detached(mut command: Command, input: OwnedFd) -> io::Result<()> {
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
    // SAFETY: with no flags and no stack this is a fork, and this process has one thread.
    match unsafe {
        libc::syscall(
            libc::SYS_clone,
            i64::from(signal_at_end),
            0i64,
            0i64,
            0i64,
            0i64,
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid as libc::pid_t),
    }
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let_go_of_descriptors().context("the guardian cannot close its descriptors")?;
    // A service manager signals all of a service's processes at once, and the program needs its
    // guardian while it shuts down.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: no handler is involved.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    // It can make do with the limit that it has.
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
    shed_privileges()?;
    guardian_server::serve(io::stdin().as_fd(), &args.interfaces)?;
    Ok(ExitCode::SUCCESS)
}

/// A reader of the program's output, say, waits until every copy of the pipe is closed.
fn let_go_of_descriptors() -> io::Result<()> {
    // SAFETY: nothing in this process owns a descriptor yet. Output and errors are replaced by an
    // inert descriptor, so that their numbers are not given out again.
    let has_failed = unsafe {
        libc::syscall(libc::SYS_close_range, 1, c_int::MAX, 0) != 0
            || libc::open(c"/".as_ptr(), libc::O_PATH) != 1
            || libc::dup(1) != 2
    };
    match has_failed {
        true => Err(io::Error::last_os_error()),
        false => Ok(()),
    }
}

fn shed_privileges() -> io::Result<()> {
    let needed = CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::NET_BIND_SERVICE
        | CapabilitySet::BPF
        | CapabilitySet::PERFMON
        | CapabilitySet::IPC_LOCK;
    let mut held = capabilities(None)?;
    held.permitted &= needed;
    held.effective &= needed;
    held.inheritable = CapabilitySet::empty();
    set_capabilities(None, held)?;
    // The program may have our uid.
    Ok(process::set_dumpable_behavior(
        DumpableBehavior::NotDumpable,
    )?)
}
