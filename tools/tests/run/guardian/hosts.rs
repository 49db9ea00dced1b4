//! Runs a test as a program under `accel run`, on a host of its own that is cabled to a peer.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, panic, thread};

use rustix::process::{Pid, Signal, Uid, WaitOptions};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use sockaccel_core::guardian;
use sockaccel_core::sys::await_condition;
use sockaccel_core::sys::per_process::Incarnation;
use sockaccel_core::sys::private_fd::Registry;

use crate::Install;

const INSIDE: &str = "SOCKACCEL_TEST_HOSTS";
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
pub const TEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The index of our end of the cable.
pub const NEAR: u32 = 11;
pub const TRUST: &str = "ACCEL_TRUST_UNPRIVILEGED";
pub const DIRECTORY: &str = "ACCEL_GUARDIAN_DIR";
pub const NOBODY: u32 = 65_534;

static PEER: OnceLock<File> = OnceLock::new();

/// Says why not, unless the test can make namespaces and change its user.
pub fn is_possible() -> bool {
    let probe = Command::new("unshare").args(["--net", "true"]).output();
    let is_possible = probe.is_ok_and(|probe| probe.status.success());
    if !is_possible {
        crate::skipping::skip("this test needs root and unshare");
    }
    is_possible
}

/// `accel run` in a new, empty network namespace.
pub fn run_isolated(install: &Install, arguments: &[&str]) -> Command {
    let mut command = install.command("unshare");
    command.arg("--net").arg(install.bin.join("accel"));
    command.arg("run").args(arguments);
    command
}

/// The guardian lends repair mode, and a ring on `near`, whose other end is the peer's `far`.
pub fn guarded(test: impl FnOnce()) {
    as_program(&["--xdp", "near"], &[(TRUST, "1")], test);
}

/// The guardian lends nothing.
pub fn ungranted(test: impl FnOnce()) {
    as_program(&["--xdp", "near"], &[], test);
}

pub fn unguarded(test: impl FnOnce()) {
    as_program(&["--verbs", "off"], &[], test);
}

fn as_program(options: &[&str], settings: &[(&str, &str)], test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        guardian::adopt_inherited();
        connect_hosts();
        return test();
    }
    if !is_possible() {
        return;
    }
    let install = Install::new();
    let mut again = run_isolated(&install, options);
    again.env(INSIDE, "1").env("PATH", SYSTEM_PATH);
    again.envs(settings.iter().copied());
    again.arg(env::current_exe().unwrap());
    again.args(["--nocapture", "--exact", thread::current().name().unwrap()]);
    let output = again.output().unwrap();
    let [said, complained] = [output.stdout, output.stderr].map(String::from_utf8);
    let (said, complained) = (said.unwrap(), complained.unwrap());
    assert!(said.contains("ok. 1 passed"), "{said}\n{complained}");
}

/// The test's own, which does not exist at first.
pub fn directory() -> PathBuf {
    env::var_os(DIRECTORY).unwrap().into()
}

/// A further `accel` on the test's host, which has only the directory in common with the test.
pub fn accel(arguments: &[&str]) -> Command {
    let mut command = Command::new(directory().with_file_name("bin/accel"));
    command.arg0("accel").args(arguments).env_clear();
    command.env("PATH", SYSTEM_PATH).env(DIRECTORY, directory());
    command
}

fn connect_hosts() {
    let peer = PEER.get_or_init(|| {
        on_a_thread(|| {
            // SAFETY: the descriptor table stays shared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        })
    });
    let peer = format!("/proc/{}/fd/{}", std::process::id(), peer.as_raw_fd());
    // With equal indexes, Linux takes up to a second to notice the carrier.
    shell(&format!(
        "ip link add near index {NEAR} type veth peer name far index 12 netns {peer}"
    ));
    let configure = |name: &str, number: u8| {
        shell(&format!(
            "ip link set lo up; ip link set {name} up; ip address add 10.0.0.{number}/24 dev {name}
             ip address add fd00::{number}/64 dev {name} nodad
             ip address add fe80::{number}/64 dev {name} nodad"
        ))
    };
    configure("near", 1);
    on_peer(|| configure("far", 2));
    let is_ready = || shell("ip route show table all").contains("local fe80::");
    let is_up = || !shell("ip link show up").contains("state DOWN");
    eventually(|| is_ready() && is_up() && on_peer(|| is_ready() && is_up()));
}

pub fn shell(script: &str) -> String {
    crate::stdout(Command::new("sh").args(["-ec", script]))
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

pub fn on_peer<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    on_a_thread(|| {
        let (peer, kind) = (PEER.get().unwrap().as_fd(), LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(peer, Some(kind)).unwrap();
        work()
    })
}

/// To the kernel, each thread has a user and capabilities of its own.
pub fn as_user<T: Send>(user: u32, work: impl FnOnce() -> T + Send) -> T {
    on_a_thread(|| {
        rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
        work()
    })
}

pub fn as_nobody<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    as_user(NOBODY, work)
}

/// Forks as the library does, and kills the child once `work` is done. Nothing that it returns is
/// dropped.
pub fn in_doomed_child<T>(work: impl FnOnce() -> T) {
    // SAFETY: the only other thread waits for this one, and holds no lock.
    let child = unsafe { libc::fork() };
    if child == 0 {
        Incarnation::begin_next();
        Registry::lock().close_in_child(None);
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(work));
        let signal = outcome.as_ref().map_or(Signal::ABORT, |_| Signal::KILL);
        rustix::process::kill_process(rustix::process::getpid(), signal).unwrap();
        unreachable!();
    }
    let ended = rustix::process::waitpid(Pid::from_raw(child), WaitOptions::empty());
    let signal = ended.unwrap().unwrap().1.terminating_signal();
    assert_eq!(signal, Some(libc::SIGKILL));
}

#[track_caller]
pub fn eventually(condition: impl FnMut() -> bool) {
    assert!(await_condition(TEST_TIMEOUT, condition));
}
