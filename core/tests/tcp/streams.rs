//! Whole transfers between two engines. The simulation checks every byte and every window.

use fastrand::Rng;
use sockaccel_core::proto::tcp::{Options, Terms};

use crate::simulation::{Habits, MILLISECOND, Path, SECOND, TERMS, World};

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

fn random_world(seed: u64) -> World {
    let rng = &mut Rng::with_seed(seed);
    let path = Path {
        delay: pick(rng, [2, 100, 5 * MILLISECOND, 150 * MILLISECOND]),
        loss: pick(rng, [0, 1, 5, 20]),
        duplication: pick(rng, [0, 0, 10]),
        reordering: pick(rng, [0, 0, 5, 50]),
        bottleneck: pick(rng, [None, None, Some((100, 5))]),
        ..Path::default()
    };
    let (mss, sack) = (pick(rng, [48, 536, 1448, 8948]), rng.u8(..4) > 0);
    let scales = [(); 2].map(|()| pick(rng, [0, 2, 7, 10]));
    let segments = |count: usize| count * usize::from(mss);
    let terms = [0, 1].map(|ours| Terms {
        mss,
        receive_mss: pick(rng, [mss, 536]),
        send_scale: scales[1 - ours],
        receive_scale: scales[ours],
        sack,
        send_buffer: pick(rng, [segments(1) - 7, segments(5) + 1, 1 << 20]),
        receive_buffer: pick(rng, [segments(1) - 7, segments(5) + 1, 1 << 20]),
        rtt: pick(rng, [0, 30, 2 * path.delay]),
        ..TERMS
    });
    let habits = [(); 2].map(|()| Habits {
        total: rng.usize(..segments(60)) * pick(rng, [0, 1, 1]),
        largest_call: pick(rng, [0, segments(1), segments(8)]),
        options: Options {
            no_delay: rng.bool(),
            cork: rng.u8(..8) == 0,
        },
        more: pick(rng, [0, 0, 30]),
        stalls: pick(rng, [0, 0, 5]),
        rebuilds: pick(rng, [0, 0, 2, 20]),
        starts_at: 0,
    });
    let mut world = World::new(path, seed);
    world.connect(terms, habits, rng.u8(..4) > 0);
    world
}

#[test]
fn every_stream_arrives_whatever_the_path_does() {
    for seed in 0..3000 {
        let run = std::panic::catch_unwind(|| random_world(seed).finish());
        assert!(run.is_ok(), "with the seed {seed}");
    }
}

fn sending(total: usize) -> [Habits; 2] {
    [
        Habits {
            total,
            ..Habits::default()
        },
        Habits::default(),
    ]
}

fn with_delay(delay: u64) -> Path {
    Path {
        delay,
        ..Path::default()
    }
}

fn transfer(path: Path, terms: Terms, total: usize) -> World {
    let mut world = World::new(path, 0);
    world.connect([terms; 2], sending(total), true);
    world.finish();
    world
}

#[test]
fn any_one_loss_is_repaired_without_a_handover() {
    for sack in [true, false] {
        let run = |doomed| {
            let path = Path {
                doomed,
                ..with_delay(5 * MILLISECOND)
            };
            transfer(path, Terms { sack, ..TERMS }, 60_000)
        };
        let unharmed = run(vec![]);
        assert_eq!(unharmed.ends[0].engine.totals().retransmissions, 0);
        let mut timeouts = 0;
        for doomed in 0..unharmed.segments {
            let world = run(vec![doomed]);
            assert_eq!(world.handovers(), []);
            assert!(
                world.ends[0].engine.totals().retransmissions <= 1,
                "losing {doomed}"
            );
            timeouts += usize::from(world.now > 200 * MILLISECOND);
        }
        // The last segment and its ACK; without SACK, also the two that too few others follow.
        assert!(timeouts <= if sack { 2 } else { 4 }, "{timeouts} timeouts");
    }
}

#[test]
fn with_sack_only_what_was_lost_is_sent_again() {
    let path = Path {
        bottleneck: Some((100, 30)),
        ..with_delay(5 * MILLISECOND)
    };
    let world = transfer(path, TERMS, 5_000_000);
    assert!(world.overflows > 20);
    assert_eq!(
        world.ends[0].engine.totals().retransmissions,
        world.overflows as u64
    );
}

#[test]
fn a_flow_fills_a_bottleneck() {
    for sack in [true, false] {
        let path = Path {
            bottleneck: Some((200, 25)),
            ..with_delay(5 * MILLISECOND)
        };
        let world = transfer(path, Terms { sack, ..TERMS }, 20_000_000);
        assert!(
            world.now < 4 * SECOND * 10 / 8,
            "{} µs with SACK {sack}",
            world.now
        );
    }
}

#[test]
fn slow_start_ends_before_it_overflows_a_long_queue() {
    let path = Path {
        bottleneck: Some((200, 200)),
        ..with_delay(5 * MILLISECOND)
    };
    let world = transfer(path, TERMS, 2_000_000);
    assert_eq!(world.overflows, 0);
    assert!(world.now < 450 * MILLISECOND, "{} µs", world.now);
}

#[test]
fn a_late_flow_gets_its_share_of_a_bottleneck() {
    let path = Path {
        bottleneck: Some((500, 30)),
        ..with_delay(5 * MILLISECOND)
    };
    let mut world = World::new(path, 0);
    for starts_at in [0, SECOND] {
        let habits = sending(usize::MAX).map(|habits| Habits {
            starts_at,
            ..habits
        });
        world.connect([TERMS; 2], habits, true);
    }
    let [before, after] = [4 * SECOND, 14 * SECOND].map(|time| {
        world.run(|world| world.now >= time);
        [world.ends[1].read, world.ends[3].read]
    });
    let [first, second] = [after[0] - before[0], after[1] - before[1]];
    assert!(
        first < second * 3 / 2 && second < first * 3 / 2,
        "{first} and {second}"
    );
}
