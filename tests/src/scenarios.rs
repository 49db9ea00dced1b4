//! Runs scenarios through `scenario.sh`, and other commands on the hosts of `ring-hosts.sh`.

use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use pretty_assertions::assert_str_eq;
use tempfile::TempDir;

use crate::built::{MODEL_NIC, PROGRAMS, RELEASE, TARGET, TESTS};
use crate::skipping::{announce, skip};
use crate::{Process, SYSTEM_PATH, TIME_LIMIT};

fn script(name: &str, ring: &str, directory: &TempDir) -> Command {
    let mut command = Command::new(format!("{TESTS}/{name}"));
    command.env_clear().env("PATH", SYSTEM_PATH);
    command.env("TMPDIR", directory.path());
    if ring.starts_with("model") {
        command.env("RING_MODEL_NIC", &*MODEL_NIC);
    }
    command
}

/// Takes the command to run on the host as further arguments.
pub fn ring_hosts(ring: &str, directory: &TempDir) -> Command {
    let mut command = script("ring-hosts.sh", ring, directory);
    command.arg(ring);
    command
}

/// A folder of scenarios, and the settings that they start with.
pub struct Suite {
    pub folder: &'static str,
    pub settings: &'static [(&'static str, &'static str)],
}

impl Suite {
    pub const fn new(folder: &'static str) -> Self {
        let settings = &[];
        Self { folder, settings }
    }

    /// Runs a scenario to its end on new hosts, and gives what it printed, less skips and repeats.
    pub fn transcript(&self, ring: &str, name: &str, is_accelerated: bool) -> String {
        LazyLock::force(&PROGRAMS);
        let directory = TempDir::new().unwrap();
        let scenario = format!("{}/{name}", self.folder);
        let output = Process::run(
            script("scenario.sh", ring, &directory)
                .args((!is_accelerated).then_some("--linux"))
                .args([&scenario, ring])
                .envs([("CARGO_TARGET_DIR", *TARGET), ("RING_BUILD", &RELEASE)])
                .env("RING_C_IS_BUILT", "1")
                .env("RING_HANG_SECONDS", (TIME_LIMIT.as_secs() - 5).to_string())
                .envs(self.settings.iter().copied()),
        );
        let mut transcript = String::new();
        for line in (output.stdout + &output.stderr).split_inclusive('\n') {
            match line.trim_end().split_once(": ") {
                Some(("skipped", reason)) => skip(reason),
                Some(("repeated", why)) => {
                    let host = if is_accelerated {
                        "on"
                    } else {
                        "on Linux, for"
                    };
                    announce(&format!("repeated: {scenario} {host} {ring}: {why}"));
                }
                _ => transcript += line,
            }
        }
        transcript
    }

    /// `on_veth` keeps Linux's transcript, which all NIC rings share.
    pub fn compare(&self, ring: &str, name: &str, on_veth: &OnceLock<String>) {
        let linux = match ring.starts_with("local") || ring.starts_with("containers") {
            true => &self.transcript(ring, name, false),
            false => on_veth.get_or_init(|| self.transcript("xdp", name, false)),
        };
        if ring == "linux" {
            // Tells a fault of the scenario from one of the shim.
            assert!(linux.ends_with("end\n"), "{linux}");
        } else {
            let ours = &self.transcript(ring, name, true);
            assert_str_eq!(linux, ours, "{name}: Linux < > {ring}");
        }
    }
}

/// Makes a scenario's test on each of its rings. build.rs writes the calls, and each test hands
/// `check` the arguments of [`Suite::compare`].
#[macro_export]
macro_rules! scenario {
    ($check:path, $name:ident: $($ring:ident)*) => {
        mod $name {
            static ON_VETH: std::sync::OnceLock<String> = std::sync::OnceLock::new();

            $(#[test]
            fn $ring() {
                $check(stringify!($ring), stringify!($name), &ON_VETH);
            })*
        }
    };
}
