//! How losses are noticed and repaired.

use sockaccel_core::proto::tcp::Terms;

use crate::script::{TERMS, check, check_with};

const FIVE_SEGMENTS: &str = "
    write 5000 => 0:1000, 1000:2000, 2000:3000, 3000:4000, 4000:5000 P
    wait 10    =>";

#[test]
fn three_sacked_segments_bring_a_retransmission_and_so_does_its_loss() {
    check(&format!(
        "{FIVE_SEGMENTS}
        0 sack 1000:2000 =>
        0 sack 1000:4000 => 0:1000
        cwnd             => 7
        0 sack 1000:5000 =>
        write 1000       => 5000:6000 P
        wait 10          =>
        0 sack 1000:6000 => 0:1000
        cwnd             => 7
        ssthresh         => 7
        0 ack 6000       =>
        wait 1000        =>"
    ));
}

#[test]
fn fewer_bring_one_after_a_quarter_of_a_round_trip() {
    check(&format!(
        "{FIVE_SEGMENTS}
        0 ack 3000 sack 4000:5000 =>
        wait 2                    =>
        wait 1                    => 3000:4000"
    ));
}

#[test]
fn a_path_that_has_reordered_gets_that_time_too() {
    check(&format!(
        "{FIVE_SEGMENTS}
        0 sack 1000:2000           =>
        0 ack 5000                 =>
        write 4000                 => 5000:6000, 6000:7000, 7000:8000, 8000:9000 P
        wait 10                    =>
        0 ack 5000 sack 6000:9000  =>
        wait 3                     => 5000:6000"
    ));
}

#[test]
fn nonsense_and_duplicate_blocks_bring_none() {
    check(&format!(
        "{FIVE_SEGMENTS}
        0 ack 1000 sack 0:1000    =>
        0 ack 1000 sack 2000:9000 =>
        0 ack 1000 sack 5000:2000 =>
        0 ack 1000 sack 1000:5000 =>
        0 ack 1000 sack 4001:4999 =>
        wait 20                   =>"
    ));
}

#[test]
fn what_the_peer_throws_away_is_sent_again() {
    check(&format!(
        "{FIVE_SEGMENTS}
        0 ack 1000 sack 2000:5000 => 1000:2000
        0 ack 2000                => 2000:3000, 3000:4000, 4000:5000 P"
    ));
}

#[test]
fn without_sack_three_duplicates_and_each_partial_ack_bring_one() {
    check_with(
        Terms {
            sack: false,
            ..TERMS
        },
        &format!(
            "{FIVE_SEGMENTS}
        0          =>
        0          =>
        0 win 100  =>
        0:1        => 5000 ack 1
        1          => 0:1000 ack 1
        1 ack 2000 => 2000:3000 ack 1
        1 ack 5000 =>
        cwnd       => 7"
        ),
    );
}

#[test]
fn a_lost_tail_is_probed_after_two_round_trips() {
    check(&format!(
        "{FIVE_SEGMENTS}
        0 ack 3000                =>
        wait 21                   =>
        wait 1                    => 4000:5000 P
        wait 10                   =>
        0 ack 3000 sack 4000:5000 => 3000:4000"
    ));
}

#[test]
fn a_pause_of_the_process_is_no_part_of_the_round_trip() {
    check(&format!(
        "{FIVE_SEGMENTS}
        pause 900             =>
        0 ack 3000 waited 900 =>
        wait 21               =>
        wait 1                => 4000:5000 P"
    ));
}

#[test]
fn a_probe_narrows_the_window_only_if_it_repaired_something() {
    for (duplicate_report, window) in [("", 7), ("sack 0:10", 10)] {
        check(&format!(
            "
            write 10                     => 0:10 P
            wait 209                     =>
            wait 1                       => 0:10 P
            0 ack 10 {duplicate_report}  =>
            write 10                     => 10:20 P
            0 ack 20                     =>
            cwnd                         => {window}"
        ));
    }
}

#[test]
fn timeouts_double_and_the_third_hands_over() {
    check_with(
        Terms {
            sack: false,
            ..TERMS
        },
        "
        write 2000 => 0:1000, 1000:2000 P
        wait 209   =>
        wait 1     => 0:1000
        cwnd       => 1
        wait 419   =>
        wait 1     => 0:1000
        wait 839   =>
        wait 1     => 0:1000, Timeouts
        0 ack 1000 => 1000:2000 P",
    );
}

#[test]
fn an_ack_of_a_retransmission_ends_the_backoff_only_with_timestamps() {
    let terms = Terms {
        sack: false,
        ..TERMS
    };
    check_with(
        terms,
        "
        write 10 => 0:10 P
        wait 220 => 0:10 P
        0 ack 10 =>
        write 10 => 10:20 P
        wait 419 =>
        wait 1   => 10:20 P",
    );
    check_with(
        terms,
        "
        write 10          => 0:10 P ts 100/0
        wait 220          => 0:10 P ts 310/0
        0 ack 10 ts 1/310 =>
        write 10          => 10:20 P ts 320/1
        wait 210          => 10:20 P ts 530/1",
    );
}
