//! A test that cannot run says why, and under CI=true it fails.

pub fn skip(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}");
    // The test harness would hide what `eprintln!` prints.
    let line = format!("skipped: {reason}\n");
    rustix::io::write(std::io::stderr(), line.as_bytes()).unwrap();
}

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
