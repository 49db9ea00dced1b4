//! Runs a test in a network namespace of its own.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use sockaccel_core::sys::await_condition;
use sockaccel_core::sys::network::{Interface, interfaces};

const INSIDE: &str = "SOCKACCEL_TEST_NAMESPACE";
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
pub const TEST_TIMEOUT: Duration = Duration::from_secs(20);

/// With no link-local addresses the links stay silent.
const SET_UP: &str = "link set lo up
    link add near address 02:00:00:00:00:01 type veth peer name far address 02:00:00:00:00:02
    link set near addrgenmode none
    link set far addrgenmode none
    link set near up
    link set far up
    address add 10.0.0.1/24 broadcast + dev near
    address add fd00::1/64 dev near nodad";

/// Runs the calling test again in a new process, where `test` finds the veth pair of [`SET_UP`].
pub fn isolated(test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        ip(SET_UP);
        // The kernel finishes bringing links and addresses up in the background.
        eventually(|| {
            let is_up = |name| ip(&format!("link show {name}")).contains("state UP");
            let routes = ip("route show table all");
            is_up("near") && is_up("far") && routes.contains("local fd00::1")
        });
        return test();
    }
    if !(unshare().arg("true").status()).is_ok_and(|status| status.success()) {
        return crate::skipping::skip("this test needs unshare, and root or user namespaces");
    }
    let mut again = unshare();
    again.arg(env::current_exe().unwrap()).env(INSIDE, "1");
    again.args(["--exact", thread::current().name().unwrap()]);
    let output = again.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}\n{}", output.status);
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.env("PATH", SYSTEM_PATH).arg("--net");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command
}

/// Runs `ip` once for each line, and returns what it printed.
pub fn ip(lines: &str) -> String {
    let run = |line: &str| {
        let output = (Command::new("ip").args(line.split_whitespace()).output()).unwrap();
        assert!(output.status.success(), "ip {line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    lines.lines().map(run).collect()
}

pub fn named(name: &str) -> Interface {
    let mut all = interfaces().unwrap().into_iter();
    all.find(|interface| interface.name == name).unwrap()
}

#[track_caller]
pub fn eventually(condition: impl FnMut() -> bool) {
    assert!(await_condition(TEST_TIMEOUT, condition));
}
