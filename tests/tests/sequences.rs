//! Random call sequences agree with the model of Linux: on Linux itself, and on each ring.

use sockaccel_tests::{Suite, can_use_nic_rings};

const SUITE: Suite = Suite {
    program: concat!(env!("OUT_DIR"), "/sequences"),
    settings: &[
        ("SEQUENCE_SEEDS", "1-16"),
        ("ACCEL_BORROW_AFTER", "0"),
        ("ACCEL_BORROW_BULK", "1"),
    ],
};

fn check(protocol: &str, ring: &str, is_accelerated: bool) {
    if ring == "local" || can_use_nic_rings() {
        let transcript = SUITE.transcript(ring, protocol, is_accelerated);
        assert!(transcript.ends_with("end\n"), "{transcript}");
    }
}

macro_rules! protocols {
    ($($protocol:ident)*) => {$(
        mod $protocol {
            #[test]
            fn linux() {
                crate::check(stringify!($protocol), "local", false);
                crate::check(stringify!($protocol), "xdp", false);
            }

            #[test]
            fn local() {
                crate::check(stringify!($protocol), "local", true);
            }

            #[test]
            fn xdp() {
                crate::check(stringify!($protocol), "xdp", true);
            }

            #[test]
            fn model() {
                crate::check(stringify!($protocol), "model", true);
            }
        }
    )*};
}

protocols!(tcp udp);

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
