//! Runs programs with and without the built library, each test in a network namespace of its own.

mod host;
mod process;
mod ring_hosts;
mod skipping;
mod snmp;
mod stats;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use host::Host;
pub use process::{Output, Process};
pub use ring_hosts::{MODEL_NIC, Suite, ring_hosts};
pub use skipping::{can_use_nic_rings, is_root, skip};
pub use snmp::TcpCounters;
pub use stats::Stats;

/// The longest that any one step may take. Only a hang reaches it.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Debian leaves the last two out of an ordinary user's PATH.
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

/// The programs that hold the scenarios: TCP on loopback, TCP on the NIC rings, and UDP.
pub const SCENARIOS: &str = concat!(env!("OUT_DIR"), "/scenarios");
pub const STREAMS: &str = concat!(env!("OUT_DIR"), "/streams");
pub const RINGS: &str = concat!(env!("OUT_DIR"), "/rings");

pub fn library() -> PathBuf {
    release_file("libsockaccel.so")
}

pub fn accel() -> PathBuf {
    release_file("accel")
}

pub fn path_with_accel() -> String {
    format!("{}:{SYSTEM_PATH}", accel().parent().unwrap().display())
}

fn release_file(name: &str) -> PathBuf {
    // A test runs as TARGET/PROFILE/deps/TEST.
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(3).unwrap().join("release").join(name);
    assert!(
        path.is_file(),
        "{path:?} is missing: run `cargo build --release` first"
    );
    path
}

/// Repeats `probe` until it gives a value, or gives `None` at the time limit.
pub fn poll_for<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + TIME_LIMIT;
    loop {
        let value = probe();
        if value.is_some() || Instant::now() > deadline {
            return value;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
