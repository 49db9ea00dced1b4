//! Every UDP scenario prints the same transcript on each kind of ring as on Linux.

use std::process::Command;
use std::sync::LazyLock;

use pretty_assertions::assert_str_eq;
use sockaccel_tests::{Process, RINGS, SYSTEM_PATH, accel};
use tempfile::TempDir;

const TESTS: &str = env!("CARGO_MANIFEST_DIR");

static MODEL_NIC: LazyLock<&str> = LazyLock::new(|| {
    let directory = concat!(env!("CARGO_TARGET_TMPDIR"), "/rings-model-nic");
    Process::run(Command::new(format!("{TESTS}/model-nic/build.sh")).arg(directory));
    directory
});

/// Says why not, if so.
fn can_use_nic_rings() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        let reason = "AF_XDP and the model NIC load eBPF programs, which takes root";
        assert!(
            !std::env::var("CI").is_ok_and(|ci| ci == "true"),
            "{reason}"
        );
        // The test harness would hide what `eprintln!` prints.
        let line = format!("skipped: {reason}\n");
        rustix::io::write(std::io::stderr(), line.as_bytes()).unwrap();
    }
    is_root
}

/// Runs a scenario on new hosts, and gives everything that it printed.
fn transcript(ring: &str, name: &str, is_accelerated: bool) -> String {
    let directory = TempDir::new().unwrap();
    let mut command = Command::new(format!("{TESTS}/ring-hosts.sh"));
    command.arg(ring).env_clear().env("PATH", SYSTEM_PATH);
    command.env("TMPDIR", directory.path());
    if ring == "model" {
        command.env("RING_MODEL_NIC", *MODEL_NIC);
    }
    if is_accelerated {
        let path = format!("{}:{SYSTEM_PATH}", accel().parent().unwrap().display());
        command.env("PATH", path).args(["accel", "run"]);
    }
    let output = Process::run(command.args([RINGS, name]));
    output.stdout + &output.stderr
}

/// `on_veth` is Linux's transcript, which all NIC rings share.
fn compare(ring: &str, name: &str, on_veth: &LazyLock<String>) {
    let linux = match ring {
        "local" => transcript(ring, name, false),
        _ if can_use_nic_rings() => String::clone(on_veth),
        _ => return,
    };
    let ours = transcript(ring, name, true);
    assert_str_eq!(linux, ours, "{name}: Linux < > {ring}");
}

macro_rules! scenario {
    ($name:ident: $($ring:ident)*) => {
        mod $name {
            use std::sync::LazyLock;

            static ON_VETH: LazyLock<String> =
                LazyLock::new(|| crate::transcript("xdp", stringify!($name), false));

            /// Tells a fault of the scenario from one of the shim.
            #[test]
            fn linux() {
                if crate::can_use_nic_rings() {
                    assert!(ON_VETH.ends_with("end\n"), "{}", *ON_VETH);
                }
            }

            $(#[test]
            fn $ring() {
                crate::compare(stringify!($ring), stringify!($name), &ON_VETH);
            })*
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/rings_tests.rs"));
