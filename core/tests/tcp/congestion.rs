//! The congestion window, against the formulas of RFC 9438.

use sockaccel_core::proto::tcp::{Micros, Terms};

use crate::script::{TERMS, check, check_with};
use crate::simulation::{self, Habits, MILLISECOND, Path, SECOND, World};

#[test]
fn slow_start_doubles_a_window_that_is_used() {
    check_with(
        Terms {
            congestion_window: 2,
            ..TERMS
        },
        "
        write 9000 => 0:1000, 1000:2000
        0 ack 2000 => 2000:3000, 3000:4000, 4000:5000, 5000:6000
        0 ack 3000 => 6000:7000, 7000:8000",
    );
}

#[test]
fn a_window_that_is_not_used_does_not_grow() {
    check(
        "
        write 3000 => 0:1000, 1000:2000, 2000:3000 P
        0 ack 3000 =>
        cwnd       => 10",
    );
}

#[test]
fn silence_halves_the_window_for_each_timeout_down_to_ten() {
    check_with(
        Terms {
            congestion_window: 100,
            ..TERMS
        },
        "
        wait 430  =>
        write 1   => 0:1 P
        cwnd      => 25
        0 ack 1   =>
        wait 1000 =>
        write 1   => 1:2 P
        cwnd      => 10",
    );
}

/// Loses a segment of the first flight, and compares the window at times after that with a curve.
fn follows(rtt: Micros, window: u32, times: &[Micros], curve: impl Fn(f64) -> f64) {
    let path = Path {
        delay: rtt / 2,
        doomed: vec![0],
        ..Path::default()
    };
    let terms = Terms {
        mss: 100,
        receive_mss: 100,
        rtt,
        congestion_window: window,
        slow_start_threshold: window,
        ..simulation::TERMS
    };
    let endless = Habits {
        total: usize::MAX,
        ..Habits::default()
    };
    let mut world = World::new(path, 0);
    world.connect([terms; 2], [endless, Habits::default()], true);
    for &time in times {
        // Noticing the loss and repairing it take a round trip each.
        world.run(|world| world.now >= time + 2 * rtt);
        let found = f64::from(world.ends[0].engine.totals().congestion_window);
        let expected = curve(time as f64 / SECOND as f64);
        assert!(
            (found / expected - 1.0).abs() < 0.05,
            "{found}, not {expected}, at {time}"
        );
    }
}

#[test]
fn on_a_long_path_the_window_follows_the_cubic_curve() {
    let plateau_at = (300.0 * 0.3 / 0.4_f64).cbrt();
    let times = [1, 3, 6, 9, 12].map(|seconds| seconds * SECOND);
    follows(100 * MILLISECOND, 300, &times, |time| {
        0.4 * (time - plateau_at).powi(3) + 300.0
    });
}

#[test]
fn on_a_short_path_it_keeps_up_with_reno() {
    let (gain, times) = (
        3.0 * 0.3 / 1.7,
        [20, 50, 150].map(|time| time * MILLISECOND),
    );
    follows(MILLISECOND, 100, &times, |time| {
        let (round_trips, to_recover) = (time * 1000.0, 30.0 / gain);
        70.0 + gain * round_trips.min(to_recover) + (round_trips - to_recover).max(0.0)
    });
}
