//! Every C scenario prints the same transcript with the shim as without it.

use pretty_assertions::assert_str_eq;
use sockaccel_tests::{Host, Process, SCENARIOS};

fn compare(name: &str, layout: &str, settings: &[(&str, &str)]) {
    let linux = Process::run(Host::create().plain(SCENARIOS).args([name, layout]));
    let shim = Process::run(
        Host::create()
            .accelerated(SCENARIOS)
            .args([name, layout])
            .envs(settings.iter().copied()),
    );
    assert_str_eq!(linux.stdout, shim.stdout, "{name}: Linux < > the shim");
    assert_str_eq!(linux.stderr, shim.stderr, "{name}: Linux < > the shim");
}

macro_rules! scenario {
    ($name:ident: $($layout:ident)*) => {
        mod $name {
            $(#[test]
            fn $layout() {
                crate::compare(stringify!($name), stringify!($layout), &[]);
            })*
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/scenarios_tests.rs"));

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
        compare(name, "processes", &[("ACCEL_SPIN_US", "-1")]);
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
        compare(name, "processes", &[("ACCEL_SPIN_US", "0")]);
    }
}
