//! Every TCP scenario prints the same transcript on each kind of ring as on Linux.

use std::sync::OnceLock;

use sockaccel_tests::Suite;

const SUITE: Suite = Suite::new("tcp");

fn check(ring: &str, name: &str, on_veth: &OnceLock<String>) {
    SUITE.compare(ring, name, on_veth);
}

include!(concat!(env!("OUT_DIR"), "/tcp.rs"));

fn check_with(name: &str, settings: &'static [(&str, &str)]) {
    Suite { settings, ..SUITE }.compare("local", name, &OnceLock::new());
}

/// By default these waits have gone to sleep by the time that something happens.
#[test]
fn events_reach_a_wait_that_never_stops_spinning() {
    for name in [
        "interrupted_without_restart",
        "waits_and_timed_reads_never_restart",
        "read_restarts_around_a_handler_that_writes",
        "masks_of_the_waits",
        "handler_leaves_by_siglongjmp",
        "cancel_in_read",
        "receive_timeout",
        "with_poll",
        "mixed_with_kernel_descriptors",
        "another_thread_changes_the_set",
        "another_thread_writes_an_eventfd",
        "handler_gets_its_information_stack_and_mask",
        "peer_is_killed_during_a_read",
    ] {
        check_with(name, &[("ACCEL_SPIN_US", "-1")]);
    }
}

/// By default these waits mostly end while spinning.
#[test]
fn no_wake_up_is_lost_when_every_wait_sleeps() {
    for name in [
        "readers_get_each_byte_once",
        "four_threads_share_one_shots",
        "huge_sendfile",
        "writable_again_as_an_edge",
        "handler_writes_during_busy_traffic",
    ] {
        check_with(name, &[("ACCEL_SPIN_US", "0")]);
    }
}
