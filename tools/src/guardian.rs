//! `accel guardian`. It is two processes, so that the death or the stop of either loses nothing:
//! the front holds the ways in and keeps the steward running, and the steward serves the programs.

mod alarm;
mod attachments;
mod closers;
mod front;
mod grant;
mod handoff;
mod introducer;
mod quota;
mod rdma;
mod reset_peer;
mod rings;
mod session;
mod shared;
mod sockets;
mod steward;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, io, ptr};

use anyhow::{Context, ensure};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use sockaccel_core::config::Settings;
use sockaccel_core::sys::privilege;

pub use grant::Grant;

/// All that a guardian keeps of the environment: it has to find the same libibverbs as programs do.
pub const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Args {
    /// Serve every program of this network namespace that can reach DIRECTORY, and introduce
    /// containers that can to each other, until SIGTERM.
    /// With ACCEL_TRUST_UNPRIVILEGED=1 they need no capabilities, and ACCEL_XDP can limit their interfaces
    #[arg(long, value_name = "DIRECTORY")]
    listen: Option<PathBuf>,
    /// Serve the program at standard input, and later ones with this ACCEL_GUARDIAN_DIR
    #[arg(long, hide = true)]
    on_demand: Option<PathBuf>,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    // The rdma ring takes none.
    ensure!(
        args.listen.is_none() || privilege::is_network_admin(),
        "the guardian needs CAP_NET_ADMIN"
    );
    let front = match (args.listen, args.on_demand) {
        (Some(directory), _) => {
            let settings = Settings::load_from("accel".as_ref(), |name| env::var_os(name))?;
            front::Front::service(&directory, Grant::of_service(&settings))
                .with_context(|| format!("cannot listen in {directory:?}"))?
        }
        (None, directory) => {
            front::Front::on_demand(&directory.unwrap_or_default(), io::stdin().as_fd())?
        }
    };
    settle_in()?;
    front.serve()?;
    Ok(ExitCode::SUCCESS)
}

/// The front is standard input.
pub fn steward() -> anyhow::Result<ExitCode> {
    // The front tells it when to end.
    crate::detached::ignore_requests_to_end();
    // `killall accel` would otherwise leave nobody to give connections back.
    rustix::thread::set_name(c"accel-steward")?;
    settle_in()?;
    steward::serve(io::stdin().as_fd())?;
    Ok(ExitCode::SUCCESS)
}

/// Undoes what it may have inherited from a program.
fn settle_in() -> io::Result<()> {
    alarm::Alarm::install_handler()?;
    // SAFETY: zeros are an empty set of signals.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut()) };
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    // It can make do with the limit that it has.
    let _ = process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    // A program may have our uid.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    env::set_current_dir("/")
}

/// Those of the calling thread.
fn shed_privileges(also_needed: CapabilitySet) -> rustix::io::Result<()> {
    let needed = also_needed
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::NET_BIND_SERVICE
        | CapabilitySet::BPF
        | CapabilitySet::PERFMON
        | CapabilitySet::IPC_LOCK;
    let mut held = capabilities(None)?;
    held.permitted &= needed;
    held.effective &= needed;
    held.inheritable = CapabilitySet::empty();
    set_capabilities(None, held)
}
