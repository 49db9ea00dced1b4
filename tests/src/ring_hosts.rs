//! Runs scenarios on the hosts that `ring-hosts.sh` makes.

use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::{Process, SYSTEM_PATH, TIME_LIMIT, library, path_with_accel};

const TESTS: &str = env!("CARGO_MANIFEST_DIR");

/// The directory of the model NIC's library.
pub static MODEL_NIC: LazyLock<&str> = LazyLock::new(|| {
    let directory = concat!(env!("OUT_DIR"), "/model-nic");
    Process::run(Command::new(format!("{TESTS}/model-nic/build.sh")).arg(directory));
    directory
});

/// Takes the command to run on the host as further arguments.
pub fn ring_hosts(ring: &str, directory: &TempDir) -> Command {
    let mut command = Command::new(format!("{TESTS}/ring-hosts.sh"));
    command.arg(ring).env_clear().env("PATH", SYSTEM_PATH);
    command.env("TMPDIR", directory.path());
    if ring.starts_with("model") {
        command.env("RING_MODEL_NIC", *MODEL_NIC);
    }
    command
}

/// A program that holds scenarios, and the settings that they start with.
pub struct Suite {
    pub program: &'static str,
    pub settings: &'static [(&'static str, &'static str)],
}

impl Suite {
    /// Runs a scenario on new hosts, and gives everything that it printed.
    pub fn transcript(&self, ring: &str, name: &str, is_accelerated: bool) -> String {
        let directory = TempDir::new().unwrap();
        let mut command = ring_hosts(ring, &directory);
        command.envs(self.settings.iter().copied());
        command.env("RING_HANG_SECONDS", (TIME_LIMIT.as_secs() - 5).to_string());
        if is_accelerated {
            command.env("PATH", path_with_accel());
            match name.ends_with("_under_a_bare_preload") {
                true => command.args(["env", &format!("LD_PRELOAD={}", library().display())]),
                false => command.args(["accel", "run"]),
            };
        }
        let output = Process::run(command.args([self.program, name]));
        output.stdout + &output.stderr
    }
}
