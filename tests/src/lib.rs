//! Runs programs with and without the built library, each test in a network namespace of its own.

mod built;
mod host;
mod process;
mod scenarios;
mod skipping;
mod snmp;
mod stats;

use std::time::{Duration, Instant};

pub use built::{MODEL_NIC, accel, c_program, library};
pub use host::Host;
pub use process::{Output, Process};
pub use scenarios::{Suite, ring_hosts};
pub use skipping::skip;
pub use snmp::TcpCounters;
pub use stats::Stats;

/// The longest that any one step may take. Only a hang reaches it.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Debian leaves the last two out of an ordinary user's PATH.
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

/// If not, skips the test for `reason`.
pub fn is_root(reason: &str) -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        skip(reason);
    }
    is_root
}

/// If not, skips the test.
pub fn can_use_nic_rings() -> bool {
    is_root("AF_XDP and the model NIC load eBPF programs, which takes root")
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
