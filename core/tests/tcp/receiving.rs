//! Which ACKs and windows arriving data gets.

use sockaccel_core::proto::tcp::Terms;

use crate::script::{TERMS, check, check_from, check_with};

#[test]
fn a_reply_carries_the_ack_until_one_comes_late() {
    check(
        "
        0:10 P          => 0 ack 10
        write 5         => 0:5 P ack 10
        10:20 P ack 5   =>
        write 5         => 5:10 P ack 20
        20:30 P ack 10  =>
        wait 39         =>
        wait 1          => 10 ack 30
        30:40 P ack 10  => 10 ack 40",
    );
}

#[test]
fn a_second_segment_or_quickack_ends_the_delay() {
    check(
        "
        0:10 P          => 0 ack 10
        write 5         => 0:5 P ack 10
        10:20 P ack 5   =>
        20:30 P ack 5   => 5 ack 30
        30:2030 ack 5   => 5 ack 2030
        2030:2040 ack 5 =>
        quickack        => 5 ack 2040
        quickack        =>
        2040:2050 ack 5 => 5 ack 2050",
    );
}

#[test]
fn bulk_gets_quick_acks_and_then_one_for_every_second_segment() {
    let row = |end| format!("{}:{end} => 0 ack {end}\n", end - 1000);
    let start: String = (1000..=16_000).step_by(1000).map(row).collect();
    check(
        &(start
            + "
        16000:17000   =>
        17000:18000   => 0 ack 18000
        18000:19000 P => 0 ack 19000
        19000:19500   => 0 ack 19500"),
    );
}

#[test]
fn early_data_is_reported_latest_first_and_joined() {
    check(
        "
        100:200 => 0 ack 0 sack 100:200
        300:400 => 0 ack 0 sack 300:400 sack 100:200
        500:600 => 0 ack 0 sack 500:600 sack 300:400 sack 100:200
        200:300 => 0 ack 0 sack 100:400 sack 500:600
        unread  => 0
        0:100   => 0 ack 400 sack 500:600
        400:550 => 0 ack 600
        unread  => 600",
    );
}

#[test]
fn data_that_comes_twice_is_reported_once() {
    check(
        "
        0:100   => 0 ack 100
        0:100   => 0 ack 100 sack 0:100
        0:50    => Dropped, 0 ack 100 sack 0:50
        50:150  => 0 ack 150 sack 50:100
        200:400 => 0 ack 150 sack 200:400
        200:300 => 0 ack 150 sack 200:300 sack 200:400
        150:200 => 0 ack 400",
    );
}

#[test]
fn sack_blocks_take_only_the_room_that_is_left() {
    check(
        "
        10:20      => 0 ack 0 sack 10:20 ts 100/0
        30:40      => 0 ack 0 sack 30:40 sack 10:20 ts 100/0
        50:60      => 0 ack 0 sack 50:60 sack 30:40 sack 10:20 ts 100/0
        70:80      => 0 ack 0 sack 70:80 sack 50:60 sack 30:40 ts 100/0
        write 1985 => 0:1000 ts 100/0, 1000:1985 P sack 70:80 ts 100/0",
    );
}

#[test]
fn without_sack_a_duplicate_ack_is_exact() {
    check_with(
        Terms {
            sack: false,
            ..TERMS
        },
        "
        0:100   => 0 ack 100 win 59900
        read 100 =>
        200:300 => 0 ack 100 win 59900
        300:400 => 0 ack 100 win 59900
        100:200 => 0 ack 400 win 59700",
    );
}

#[test]
fn a_full_buffer_closes_the_window_and_only_a_useful_one_reopens() {
    check_with(
        Terms {
            receive_buffer: 4000,
            ..TERMS
        },
        "
        0:3500    => 0 ack 3500 win 500
        3500:4500 => 0 ack 4000 win 0
        4000:4001 => 0 ack 4000 win 0
        4001:4002 => Dropped, 0 ack 4000 win 0
        read 999  =>
        3999      => Dropped, 0 ack 4000 win 0
        read 1    => 0 ack 4000 win 1000
        read 999  =>
        read 1    => 0 ack 4000 win 2000
        read 2000 => 0 ack 4000 win 4000",
    );
}

#[test]
fn a_scaled_window_rounds_up_but_not_for_ever() {
    let terms = Terms {
        receive_buffer: 256,
        receive_scale: 7,
        ..TERMS
    };
    check_with(
        terms,
        "
        0:200   => 0 ack 200 win 1
        200:300 => 0 ack 300 win 1
        300:400 => 0 ack 400 win 0
        400:500 => 0 ack 428 win 0",
    );
}

#[test]
fn the_kernels_window_and_debt_are_honoured() {
    let terms = Terms {
        receive_buffer: 2000,
        ..TERMS
    };
    check_from(
        terms,
        |snapshot| {
            snapshot.unread = vec![0; 100];
            snapshot.window.rcv_wup -= 100;
            snapshot.window.rcv_wnd = 9100;
        },
        "
        start  => 0 ack 0 win 9000
        0:9000 => 0 ack 9000 win 0
        unread => 9100",
    );
    check_from(
        terms,
        |snapshot| snapshot.window.rcv_wnd = 300,
        "start => 0 ack 0 win 2000",
    );
}

#[test]
fn the_echo_is_of_the_oldest_unanswered_segment_and_old_stamps_are_refused() {
    check(
        "
        write 1                     => 0:1 P ts 100/0
        0:10 ack 1 ts 4294967290/0  => 1 ack 10 ts 100/4294967290
        wait 7                      =>
        write 1                     => 1:2 P ack 10 ts 107/4294967290
        10:20 ack 2 ts 5/107        =>
        20:30 ack 2 ts 6/107        => 2 ack 30 ts 107/5
        40:50 ack 2 ts 9/107        => 2 ack 30 sack 40:50 ts 107/5
        30:40 ack 2 ts 3/107        => Dropped, 2 ack 30 sack 40:50 ts 107/5
        30:40 ack 2 ts 4/107        => 2 ack 50 ts 107/5
        50:60 ack 2                 => 2 ack 60 ts 107/5
        60 R ts 1/0                 => ForKernel, Reset",
    );
}

#[test]
fn the_peers_stamp_is_forgotten_before_its_clock_can_wrap() {
    check(
        "
        0:10 ack 0 ts 5/0           => 0 ack 10 ts 100/5
        wait 2160000000             => Idle
        10:20 ack 0 ts 2160000005/0 => 0 ack 20 ts 2160000100/2160000005",
    );
}
