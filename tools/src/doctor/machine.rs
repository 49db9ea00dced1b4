//! What does not depend on an interface.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::Access;
use rustix::process::geteuid;
use rustix::thread::CapabilitySet;
use sockaccel_core::config::Settings;
use sockaccel_core::guardian::introduction;
use sockaccel_core::probe;
use sockaccel_core::proto::Protocol;
use sockaccel_core::stats::{Reason, directory};
use sockaccel_core::sys::filters::conntrack;
use sockaccel_core::sys::seccomp::Allowance;
use sockaccel_core::sys::{Errno, proc};

use super::check::Verdict::{No, Off, Partly, Yes};
use super::check::{Check, Role, Section, Topic};
use super::privileges;
use super::sandbox::Sandbox;
use crate::run::library_origin;

pub fn examine(settings: &Settings, sandbox: &Sandbox) -> Section {
    let mut checks = vec![library(settings), stats(settings)];
    checks.extend(sandbox.checks(settings));
    checks.push(local(settings, sandbox));
    let directory = settings
        .guardian_dir
        .as_deref()
        .filter(|_| sandbox.leaves(Allowance::Local));
    checks.extend(directory.map(guardian));
    Section {
        kind: "machine",
        name: None,
        title: format!("This machine, for uid {}", geteuid().as_raw()),
        checks,
    }
}

/// What TCP needs beside the ring itself.
pub fn examine_nic_tcp(settings: &Settings) -> Section {
    Section {
        kind: "nic_tcp",
        name: None,
        title: "TCP on the xdp and verbs rings".into(),
        checks: vec![
            repair(),
            tracking(),
            lending(settings),
            congestion_notices(),
        ],
    }
}

fn library(settings: &Settings) -> Check {
    let topic = Topic("library", Role::Essential);
    match library_origin() {
        Ok(_) if !settings.enable => {
            (topic.is(Off, Reason::Disabled.text())).because(Reason::Disabled)
        }
        Ok(path) => topic.is(Yes, format!("in {}", path.display())),
        Err(error) => (topic.is(No, format!("{error:#}"))).fix("Build or install sockaccel again."),
    }
}

fn stats(settings: &Settings) -> Check {
    let (topic, user) = (Topic("stats", Role::Detail), geteuid().as_raw());
    let path = (settings.stats_dir.clone()).unwrap_or_else(|| directory::default_for(user));
    let found = path.symlink_metadata().ok();
    let is_squatted = settings.stats_dir.is_none()
        && (found.as_ref()).is_some_and(|found| !found.is_dir() || found.uid() != user);
    // A missing one is made by the first process.
    let written = found.map_or(path.parent().unwrap_or(&path), |_| &path);
    let problem = match rustix::fs::access(written.join("."), Access::WRITE_OK) {
        _ if is_squatted => "it is not a directory of this user's".into(),
        Ok(()) => return topic.is(Yes, format!("counters go to {}", path.display())),
        Err(error) => error.to_string(),
    };
    let finding = format!(
        "programs will be missing from `accel stats`, since {} cannot be used: {problem}",
        path.display()
    );
    (topic.is(No, finding)).fix("Set `ACCEL_STATS_DIR` to a directory that this user can write to.")
}

fn local(settings: &Settings, sandbox: &Sandbox) -> Check {
    const REACH: &str = "between accelerated programs in this network namespace";
    let topic = Topic("local", Role::Ring);
    if !sandbox.leaves(Allowance::Local) {
        return topic
            .refused(Reason::Sandboxed)
            .fix("Allow what `sandbox` names.");
    }
    match probe::local(Protocol::Tcp).map(|()| probe::local(Protocol::Udp)) {
        Err(reason @ Reason::PartnerRefused) => {
            let finding = "this uid stands for every unmapped user, so no peer can trust it";
            let fix = "Run as a user that the user namespace maps, other than the overflow uid.";
            topic.is(No, finding).because(reason).fix(fix)
        }
        Err(reason) => topic.refused(reason),
        Ok(_) if !settings.local => {
            (topic.is(Off, Reason::LocalRingOff.text())).because(Reason::LocalRingOff)
        }
        Ok(Err(reason)) => (topic.is(Partly, format!("TCP {REACH}, but no UDP"))).because(reason),
        Ok(Ok(())) => topic.is(Yes, format!("TCP and UDP {REACH}")),
    }
}

/// It connects, as a program would, and hangs up.
fn guardian(directory: &Path) -> Check {
    const SERVICE: &str = "Run `systemctl enable --now sockaccel-guardian` or \
        `accel guardian --listen /run/sockaccel` on the host";
    let (topic, socket) = (
        Topic("guardian", Role::Detail),
        introduction::path(directory),
    );
    let (verdict, problem, fix) = match introduction::connect(directory) {
        Ok(_) => {
            let finding = format!(
                "{} can be reached, so TCP pairs with other containers too",
                socket.display()
            );
            return topic.is(Yes, finding);
        }
        Err(Errno::NOENT) => (
            Off,
            format!("there is no {}", directory.display()),
            format!("{SERVICE}, and mount that directory in each container."),
        ),
        Err(Errno::CONNREFUSED) => (
            No,
            match rustix::fs::access(&socket, Access::WRITE_OK) {
                Ok(()) => format!("no trusted service introduces at {}", socket.display()),
                Err(error) => format!("{} cannot be used: {error}", socket.display()),
            },
            format!(
                "{SERVICE}: as root, of this version, and with CAP_NET_ADMIN, CAP_BPF, CAP_SETUID and \
                 CAP_SYS_ADMIN. If its directory has been made anew, restart the container."
            ),
        ),
        Err(error) => (
            No,
            format!("{} cannot be reached: {error}", socket.display()),
            "Check that the service runs, and that the sandbox allows `AF_UNIX`.".into(),
        ),
    };
    let finding = format!("{problem}, so TCP with other containers stays on the kernel");
    topic
        .is(verdict, finding)
        .because(Reason::PeerNotLocal)
        .fix(fix)
}

fn repair() -> Check {
    let topic = Topic("repair", Role::Detail);
    match probe::repair() {
        Ok(()) => topic.is(Yes, "connections can be taken from the kernel"),
        Err(Reason::NoPrivilege) => {
            let fix = "Let the sandbox allow the socket option `TCP_REPAIR`.";
            privileges::refused(topic, CapabilitySet::NET_ADMIN, fix)
        }
        Err(Reason::RepairRefused) => topic
            .is(No, "the kernel is too old, so only UDP gets these rings")
            .fix("Use Linux 5.14 or later."),
        Err(reason) => topic.refused(reason),
    }
}

fn tracking() -> Check {
    let topic = Topic("conntrack", Role::Detail);
    let nowhere = std::net::SocketAddr::from(([0; 4], 0));
    match conntrack::keep(Protocol::Tcp as u8, [nowhere; 2]) {
        _ if conntrack::is_table_empty() == Ok(true) => {
            topic.is(Yes, "no connection is tracked now")
        }
        Ok(_) | Err(Errno::PERM) => topic.is(
            Yes,
            "connections are tracked, and only those under NAT stay on the kernel",
        ),
        Err(_) => topic
            .is(
                Partly,
                "tracked connections cannot be looked up, and stay on the kernel",
            )
            .because(Reason::Tracked),
    }
}

fn lending(settings: &Settings) -> Check {
    let finding = match settings.trusts_unprivileged {
        true => {
            "ACCEL_TRUST_UNPRIVILEGED=1 lends NIC rings to processes that drop their capabilities"
        }
        false => {
            "a process that drops its capabilities has no NIC ring, unless ACCEL_TRUST_UNPRIVILEGED=1"
        }
    };
    Topic("lending", Role::Detail).is(Yes, finding)
}

fn congestion_notices() -> Check {
    let topic = Topic("ecn", Role::Detail);
    match proc::sysctl("net/ipv4/tcp_ecn") {
        // The values under which this host asks for ECN.
        Some(1 | 3 | 4) => {
            let finding =
                "outgoing connections ask for ECN, and those that get it stay on the kernel";
            let check = topic.is(Partly, finding).because(Reason::TcpFeature);
            check.fix("Run `sysctl net.ipv4.tcp_ecn=0`.")
        }
        _ => topic.is(Yes, "outgoing connections do not ask for ECN"),
    }
}
