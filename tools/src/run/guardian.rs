//! Starting the guardian, and being it.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsFd;
use std::process::{Command, ExitCode};

use anyhow::Context;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use sockaccel_core::config::Settings;
use sockaccel_core::guardian::door::{self, Door};
use sockaccel_core::ring::nic;

use crate::detached;

/// The door is standard input.
#[derive(clap::Args)]
pub struct Args {
    /// The interfaces on which to open AF_XDP sockets
    interfaces: Vec<String>,
}

/// Gives `program` a guardian, if it could use a NIC ring and we have privileges to keep for it.
pub fn start_if_useful(settings: &Settings, program: &mut Command) -> io::Result<()> {
    let may_use_nic = settings.enable && nic::is_possible_under(settings);
    if !may_use_nic || !(capabilities(None)?.effective).contains(CapabilitySet::NET_ADMIN) {
        return Ok(());
    }
    let mut guardian = detached::command("guardian")?;
    guardian.arg("--").args(&settings.xdp);

    let (door, guardians_end) = Door::new()?;
    detached::start(guardian, guardians_end)?;
    program.env(door::VARIABLE, door.bequeath()?);
    Ok(())
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let_go_of_descriptors().context("the guardian cannot close its descriptors")?;
    // The program needs its guardian while it shuts down.
    detached::ignore_requests_to_end();
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    // It can make do with the limit that it has.
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
    shed_privileges()?;
    crate::guardian::serve(io::stdin().as_fd(), &args.interfaces)?;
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
