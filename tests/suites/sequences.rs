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

/// Repeats a seed whose point depends on timing.
fn repeat(settings: &'static [(&'static str, &'static str)]) {
    for _ in 0..12 {
        let transcript = Suite { settings, ..SUITE }.transcript("local", "tcp", true);
        assert!(transcript.ends_with("end\n"), "{transcript}");
    }
}

/// In some runs, this seed gives back behind a full congestion window, and a reset follows.
#[test]
fn bytes_that_were_readable_outlast_a_give_back_and_a_reset() {
    repeat(&[("SEQUENCE_SEEDS", "1036"), ("ACCEL_BORROW_AFTER", "0")]);
}

/// In some runs, this seed borrows while the sender's kernel socket holds a few bytes back.
#[test]
fn the_unread_count_stops_at_a_gap_before_the_ring() {
    repeat(&[("SEQUENCE_SEEDS", "191"), ("ACCEL_BORROW_AFTER", "0")]);
}
