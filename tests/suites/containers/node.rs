//! A host with the guardian's service, and containers on its bridges.

use std::fs;
use std::process::Command;

use sockaccel_tests::{Host, Process, accel, library};

/// It leaves the program, as pid 1, a read-only root and nothing of ours but the guardian's directory.
const CONFINE: &str = r#"mount -o remount,bind,ro / && mount -t tmpfs tmpfs /dev/shm &&
    mount -o bind,ro "$ACCEL_GUARDIAN_DIR" "$ACCEL_GUARDIAN_DIR" && unset ACCEL_STATS_DIR &&
    user=$1 && shift &&
    exec setpriv --reuid "$user" --regid "$user" --clear-groups --bounding-set -all --no-new-privs "$@""#;

pub struct Node {
    _guardian: Process,
    pub host: Host,
}

pub fn run(host: &Host, script: &str) -> String {
    Process::run(host.plain("sh").args(["-ec", script])).stdout
}

impl Node {
    pub fn create() -> Self {
        let host = Host::create();
        // Another user may have no way into the checkout.
        fs::copy(library(), host.path("libsockaccel.so")).unwrap();
        let mut service = host.plain(accel());
        let guardian = Process::start(
            service
                .args(["guardian", "--listen"])
                .arg(host.path("guardian")),
        );
        guardian.await_state("listen", || {
            (fs::read_dir(host.path("guardian")).ok()?.count() == 2).then_some(())
        });
        Self {
            _guardian: guardian,
            host,
        }
    }

    pub fn add_container(&self, bridge: &str, address: &str) -> Host {
        let container = Host::create();
        let id = container.holder();
        run(
            &self.host,
            &format!(
                "ip link show {bridge} || ip link add {bridge} up type bridge
             ip link add port{id} index {} master {bridge} up type veth peer name eth0 netns {id}",
                id + 100
            ),
        );
        run(
            &container,
            &format!("ip address add {address}/24 dev eth0; ip link set eth0 up"),
        );
        container
    }

    /// An accelerated command, with mount and pid namespaces of its own and no capability.
    pub fn confined(
        &self,
        container: &Host,
        user: u32,
        has_user_namespace: bool,
        line: &str,
    ) -> Command {
        let mut command = container.plain("unshare");
        command.env("ACCEL_GUARDIAN_DIR", self.host.path("guardian"));
        command.args([
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            CONFINE,
            "sh",
            &user.to_string(),
        ]);
        if has_user_namespace {
            command.args(["unshare", "--map-user=1000", "--map-group=1000"]);
        }
        let preload = format!("LD_PRELOAD={}", self.host.path("libsockaccel.so").display());
        command.args(["env", &preload]).args(line.split(' '));
        command
    }
}
