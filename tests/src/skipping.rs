//! A test that cannot run says why, and under CI=true it fails. The other packages' tests include
//! this file too.

use std::io::Write;

pub fn skip(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}");
    announce(&format!("skipped: {reason}"));
}

/// The test harness would hide what `eprintln!` prints.
pub fn announce(line: &str) {
    let line = format!("{line}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
