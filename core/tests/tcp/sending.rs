//! When written bytes go out.

use sockaccel_core::proto::tcp::{Snapshot, Terms};

use crate::script::{TERMS, check, check_from, check_with};

#[test]
fn nagle_allows_one_short_segment_in_flight() {
    check(
        "
        write 2100      => 0:1000, 1000:2000, 2000:2100 P
        write 10        =>
        write 1000      => 2100:3100
        0 ack 2000      =>
        0 ack 2100      => 3100:3110 P
        write 10        =>
        options nodelay => 3110:3120 P
        write 10        => 3120:3130 P",
    );
}

#[test]
fn a_cork_holds_the_tail_for_200_ms_or_until_pushed() {
    check(
        "
        options cork         =>
        write 100            =>
        wait 199             =>
        write 100            =>
        wait 1               => 0:200 P
        0 ack 200            =>
        write 1100           => 200:1200
        options              => 1200:1300 P
        options cork         =>
        write 5              =>
        options cork nodelay => 1300:1305 P
        write 5              =>",
    );
}

#[test]
fn msg_more_holds_the_tail_until_a_plain_write() {
    check(
        "
        options nodelay =>
        write 10 more   =>
        write 10 more   =>
        write 10        => 0:30 P
        0 ack 30        =>
        write 10 more   =>
        wait 200        => 30:40 P",
    );
}

#[test]
fn a_closed_window_is_probed_ever_more_slowly() {
    check(
        "
        0 win 0    =>
        write 500  =>
        wait 209   =>
        wait 1     => -1 ack 0
        0 win 0    =>
        wait 419   =>
        wait 1     => -1 ack 0
        0 win 5000 => 0:500 P",
    );
}

#[test]
fn a_silly_window_is_filled_only_after_a_wait() {
    check(
        "
        write 1             => 0:1 P
        wait 10             =>
        0 ack 1 win 1300    =>
        write 3000          => 1:1001
        wait 10             =>
        0 ack 1001 win 300  =>
        wait 209            =>
        wait 1              => 1001:1301",
    );
}

#[test]
fn a_peer_with_a_tiny_buffer_gets_half_a_window_at_once() {
    let tiny = |snapshot: &mut Snapshot| {
        (snapshot.window.snd_wnd, snapshot.window.max_window) = (600, 600);
    };
    check_from(
        TERMS,
        tiny,
        "
        write 2000        => 0:600
        0 ack 600 win 299 =>
        0 ack 600 win 300 => 600:900",
    );
}

#[test]
fn the_peers_window_is_scaled_and_an_old_one_is_ignored() {
    check_with(
        Terms {
            send_scale: 3,
            ..TERMS
        },
        "
        10:20 win 250 => 0 ack 0 sack 10:20
        0:10 win 5000 => 0 ack 20
        write 5000    => 0:1000 ack 20, 1000:2000 ack 20",
    );
}

#[test]
fn a_bare_ack_stays_inside_a_window_that_shrank() {
    check(
        "
        write 2000           => 0:1000, 1000:2000 P
        0:10 ack 1000 win 0  => 1000 ack 10",
    );
}

#[test]
fn it_is_writable_while_a_third_of_the_buffer_is_free() {
    check_with(
        Terms {
            send_buffer: 3000,
            ..TERMS
        },
        "
        write 2000 => 0:1000, 1000:2000 P
        writable   => true
        write 5000 => 2000:3000 P
        0 ack 998  =>
        writable   => false
        0 ack 1000 =>
        writable   => true",
    );
}

#[test]
fn a_snapshots_unsent_bytes_go_at_once_and_its_sent_ones_when_lost() {
    check_from(
        TERMS,
        |snapshot| (snapshot.outgoing, snapshot.sent) = (vec![0; 3000], 1500),
        "
        start                     => 1500:2500, 2500:3000 P
        wait 10                   =>
        0 ack 1000 sack 1500:3000 =>
        wait 3                    => 1000:1500",
    );
}
