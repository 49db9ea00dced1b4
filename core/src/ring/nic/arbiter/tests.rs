use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;

/// Makes a fingerprint of a small number.
fn spread(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// An arbiter that has been started, and what it has delivered.
struct Feed {
    arbiter: Arbiter,
    conditions: Conditions,
    sender: SocketAddr,
    next: Sighting,
    delivered: Vec<u64>,
}

impl Feed {
    fn new(is_watched: bool) -> Self {
        let mut arbiter = Arbiter::new(1, is_watched);
        arbiter.start(0);
        Self {
            arbiter,
            conditions: Conditions {
                debts: Some(Debts::without_filter().into()),
                ..Conditions::default()
            },
            sender: ([192, 0, 2, 1], 0).into(),
            next: Sighting {
                fingerprint: 0,
                marks: [1, 0],
                hardware_time: 0,
                time: 0,
            },
            delivered: Vec::new(),
        }
    }

    fn arrive(&mut self, fingerprint: u64, is_copy: bool) -> bool {
        let (arbiter, mut it) = (
            &mut self.arbiter,
            Sighting {
                fingerprint: spread(fingerprint),
                ..self.next
            },
        );
        let is_delivered = match is_copy {
            true => arbiter.admits_copy(self.sender, it, &self.conditions),
            false => arbiter.admits_original(self.sender, &mut it, &self.conditions),
        };
        self.delivered.extend(is_delivered.then_some(fingerprint));
        is_delivered
    }

    /// Plays copies in capitals and originals in small letters, and gives those that are delivered.
    fn play(&mut self, time: Micros, arrivals: &str) -> String {
        self.next.time = time;
        let is_delivered =
            |it: &char| self.arrive(it.to_ascii_lowercase().into(), it.is_uppercase());
        arrivals.chars().filter(is_delivered).collect()
    }
}

#[test]
fn copies_count_only_while_the_kernel_agrees_and_nothing_is_missing() {
    for (arrivals, delivered) in [
        ("AaBbCDcd", "aBCD"),
        ("ABCD", ""),
        ("abc", "abc"),
        ("ABaCbcDd", "abcD"),
        ("AabBCcDd", "abcD"),
        // The kernel drops one, or reorders two.
        ("AaBCcDd", "aBCD"),
        ("AaBCcbDd", "aBCD"),
        // One has no copy, as when it came in fragments.
        ("AabCcDd", "abcD"),
        ("aBAbCacD", "abacD"),
        ("AaAAaaAa", "aAAA"),
        ("aaAAAaAa", "aaaA"),
    ] {
        assert_eq!(Feed::new(true).play(0, arrivals), delivered, "{arrivals}");
    }
}

#[test]
fn an_original_stays_owed_across_a_leave_and_a_join() {
    let feed = &mut Feed::new(true);
    assert_eq!(feed.play(0, "AaB"), "aB");
    feed.arbiter.stop();
    assert!(feed.arbiter.resume());
    assert_eq!(feed.play(0, "bCc"), "c");
}

#[test]
fn a_sender_that_the_kernel_has_begun_to_stop_is_stopped_too() {
    let feed = &mut Feed::new(true);
    assert_eq!(feed.play(0, "AaBC"), "aBC");
    assert_eq!(feed.play(USUAL_LAG, "DEeFf"), "eF");
    assert_eq!(feed.play(60 * SILENCE, "Ggb"), "Gb");
    let unwatched = &mut Feed::new(false);
    assert_eq!(unwatched.play(0, "AaBb"), "aB");
    assert_eq!(unwatched.play(UNWATCHED_TRUST, "CcD"), "cD");
}

#[test]
fn rewritten_datagrams_come_from_the_kernel_with_the_time_of_their_copies() {
    let feed = &mut Feed::new(true);
    for number in 1..4 {
        let mut original = Sighting {
            fingerprint: spread(number),
            marks: [1, 4],
            hardware_time: 0,
            ..feed.next
        };
        feed.next.hardware_time = number;
        assert!(!feed.arrive(number, true));
        assert!((feed.arbiter).admits_original(feed.sender, &mut original, &feed.conditions));
        assert_eq!(original.hardware_time, number);
    }
}

#[test]
fn no_copy_counts_before_the_start_after_an_overflow_or_after_the_stop() {
    let feed = &mut Feed {
        arbiter: Arbiter::new(1, true),
        ..Feed::new(true)
    };
    assert_eq!(feed.play(0, "AaBb"), "ab");
    feed.arbiter.start(0);
    assert_eq!(feed.play(0, "CcD"), "cD");
    feed.conditions.overflows = 1;
    assert_eq!(feed.play(0, "E"), "");
    feed.arbiter.stop();
    feed.arbiter.start(1);
    assert!(feed.arbiter.is_owed(LONGEST_LAG - 1) && !feed.arbiter.is_owed(LONGEST_LAG));
    assert_eq!(feed.play(0, "Fdef"), "ef");
    assert!(!feed.arbiter.is_owed(0));
}

#[test]
fn a_debt_outlasts_its_arbiter_for_a_while() {
    let lifetime = DEBT_LIFETIME.as_micros() as Micros;
    let feed = &mut Feed::new(true);
    assert_eq!(feed.play(0, "AaBCDd"), "aBCD");
    assert!(!feed.arbiter.is_owed(0) && feed.arbiter.has_debts(lifetime - 1));
    feed.arbiter = Arbiter::new(1, true);
    assert_eq!(feed.play(lifetime / 2, "bb"), "b");
    assert_eq!(feed.play(lifetime + SILENCE, "c"), "c");
}

#[test]
fn an_original_is_delivered_if_the_filter_has_dropped_an_equal_one() {
    let feed = &mut Feed::new(true);
    assert_eq!(feed.play(0, "AaB"), "aB");
    let debts = feed.conditions.debts.as_ref().unwrap();
    assert!(debts.repay(Debt::new(1, spread('b'.into())), false, 0));
    assert_eq!(feed.play(0, "b"), "b");
}

#[test]
fn senders_beyond_the_limit_get_originals_until_one_falls_silent() {
    let feed = &mut Feed::new(true);
    for port in 1..=MOST_SENDERS as u16 {
        assert_eq!(feed.play(0, "AaBb"), "aB");
        feed.sender.set_port(port);
    }
    assert_eq!(feed.play(0, "AaBb"), "ab");
    assert_eq!(feed.play(SILENCE + 1, "CcDd"), "cD");
}

#[test]
fn copies_beyond_the_limit_overtake_nothing() {
    let (feed, last) = (&mut Feed::new(true), MOST_PENDING as u64 + 100);
    assert!(!feed.arrive(0, true) && feed.arrive(0, false));
    (1..=last).for_each(|number| _ = feed.arrive(number, true));
    assert!(!feed.arrive(1, false) && !feed.arrive(last + 1, true));
    (2..=last + 1).for_each(|number| _ = feed.arrive(number, false));
    assert!(feed.delivered.iter().copied().eq(0..=last + 1));
}

/// Few fingerprints make many datagrams alike. Only those that differ are told apart across a gap.
#[test]
fn any_interleaving_delivers_each_datagram_once_and_in_order() {
    let turns = prop::collection::vec((any::<u64>(), 0..8, 0..4usize, 0..4usize), 0..300);
    let kinds = prop::sample::select(vec![1, 2, 5, u64::MAX]);
    let seeded = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let check = |(kinds, turns): (u64, Vec<(u64, i32, usize, usize)>)| {
        let sent = Vec::from_iter(turns.iter().map(|turn| turn.0 % kinds));
        let feed = &mut Feed::new(true);
        let (mut copies, mut originals) = (sent.iter(), sent.iter());
        for &(_, luck, copied, passed) in &turns {
            for &number in copies.by_ref().take(copied) {
                match luck == 0 && kinds == u64::MAX {
                    true => feed.conditions.gaps += 1,
                    false => _ = feed.arrive(number, true),
                }
            }
            (originals.by_ref().take(passed)).for_each(|&number| _ = feed.arrive(number, false));
        }
        originals.for_each(|&number| _ = feed.arrive(number, false));
        prop_assert_eq!(&feed.delivered, &sent);
        Ok(())
    };
    let outcome = TestRunner::new(seeded).run(&(kinds, turns), check);
    outcome.unwrap();
}
