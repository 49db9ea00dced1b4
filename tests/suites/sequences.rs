//! Random call sequences agree with the model of Linux: on Linux itself, and on each ring.

use sockaccel_tests::Suite;

const SUITE: Suite = Suite::new("sequences");

fn check(ring: &str, protocol: &str, _: &std::sync::OnceLock<String>) {
    let runs: &[_] = match ring {
        "linux" => &[("local", false), ("xdp", false)],
        _ => &[(ring, true)],
    };
    for &(ring, is_accelerated) in runs {
        let transcript = SUITE.transcript(ring, protocol, is_accelerated);
        assert!(transcript.ends_with("end\n"), "{transcript}");
    }
}

include!(concat!(env!("OUT_DIR"), "/sequences.rs"));
