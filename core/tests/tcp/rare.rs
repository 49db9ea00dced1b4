//! What goes to the kernel, and what is only challenged.

use sockaccel_core::proto::tcp::Terms;

use crate::script::{TERMS, check, check_with};

#[test]
fn a_fin_in_order_gives_up_its_data_and_ack_first() {
    check(
        "
        write 5         => 0:5 P
        0:10 F ack 5    => ForKernel, 5 ack 10, Closing
        unread          => 10
        wait 1000       =>
        10 F ack 5      => ForKernel
        11 R            => ForKernel, Reset",
    );
}

#[test]
fn a_fin_beyond_a_hole_or_the_window_has_to_come_again() {
    check(
        "
        10:20 F => 0 ack 0 sack 10:20
        20 F    => 0 ack 0 sack 10:20
        0:10    => 0 ack 20
        20 F    => ForKernel, Closing",
    );
    check_with(
        Terms {
            receive_buffer: 100,
            ..TERMS
        },
        "
        0:101 F => 0 ack 100
        100 F   => ForKernel, Closing",
    );
}

#[test]
fn only_an_exact_reset_counts_and_challenges_are_rationed() {
    check(
        "
        60001 R  => Dropped
        -1 R     => Dropped
        1 R      => Dropped, 0 ack 0
        2 R      => Dropped
        wait 499 =>
        0 S      => Dropped
        wait 1   =>
        0 S      => Dropped, 0 ack 0
        0 R -    => ForKernel, Reset",
    );
}

#[test]
fn data_needs_a_believable_ack() {
    check(
        "
        0:10 -          => Dropped
        0:10 ack 1      => Dropped, 0 ack 0
        wait 500        =>
        0:10 ack -60001 => Dropped, 0 ack 0
        unread          => 0
        0:10 ack -60000 => 0 ack 10",
    );
}

#[test]
fn what_the_engine_lacks_is_left_untouched_if_it_is_in_the_window() {
    for (mark, reason) in [
        ("U", "Urgent"),
        ("E", "Ecn"),
        ("W", "Ecn"),
        ("unknown", "UnknownOption"),
    ] {
        check(&format!(
            "
            70000:70010 {mark} => Dropped, 0 ack 0
            0:10 {mark}        => ForKernel, {reason}
            unread             => 0
            0:10               => 0 ack 10"
        ));
    }
}

#[test]
fn two_seconds_without_data_are_idle_whatever_probes_come() {
    check(
        "
        wait 1999 =>
        0:10      => 0 ack 10
        wait 1000 =>
        9         => Dropped, 0 ack 10
        10        =>
        wait 999  =>
        wait 1    => Idle
        10 F      => ForKernel, Closing",
    );
}

#[test]
fn a_send_that_queues_nothing_does_not_put_idleness_off() {
    check(
        "
        wait 1000 =>
        write 0   =>
        wait 1000 => Idle",
    );
}

#[test]
fn waiting_for_an_ack_on_a_slow_path_is_not_idle() {
    check_with(
        Terms {
            rtt: 3_000_000,
            ..TERMS
        },
        "
        write 10  => 0:10 P
        wait 3000 =>
        0 ack 10  =>
        wait 2000 => Idle",
    );
}
