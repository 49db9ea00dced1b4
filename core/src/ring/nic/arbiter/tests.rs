use super::*;

const SENDER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);

fn sighting(fingerprint: u64, time: Micros) -> Sighting {
    Sighting {
        fingerprint,
        marks: [1, 0],
        hardware_time: 0,
        time,
    }
}

fn running(is_watched: bool) -> Arbiter {
    let mut arbiter = Arbiter::new(is_watched);
    arbiter.start(0);
    arbiter
}

/// Plays copies in capitals and originals in small letters, a microsecond apart from `time`, and
/// gives those that are delivered.
fn play(arbiter: &mut Arbiter, time: Micros, arrivals: &str) -> String {
    let is_delivered = |&(letter, time): &(char, Micros)| {
        let mut it = sighting(letter.to_ascii_lowercase().into(), time);
        match letter.is_uppercase() {
            true => arbiter.admits_copy(SENDER, it, 0),
            false => arbiter.admits_original(SENDER, &mut it),
        }
    };
    let delivered = arrivals.chars().zip(time..).filter(is_delivered);
    delivered.map(|(letter, _)| letter).collect()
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
        ("AaAAaaAa", "aAAA"),
        ("aaAAAaAa", "aaaA"),
    ] {
        assert_eq!(
            play(&mut running(true), 0, arrivals),
            delivered,
            "{arrivals}"
        );
    }
}

#[test]
fn a_sender_that_the_kernel_has_begun_to_stop_is_stopped_too() {
    let arbiter = &mut running(true);
    assert_eq!(play(arbiter, 0, "AaBC"), "aBC");
    assert_eq!(play(arbiter, USUAL_LAG + 2, "DEeFf"), "eF");
    assert_eq!(play(arbiter, 60 * SILENCE, "G"), "G");
    let unwatched = &mut running(false);
    assert_eq!(play(unwatched, 0, "AaBb"), "aB");
    assert_eq!(play(unwatched, UNWATCHED_TRUST + 3, "CcD"), "cD");
}

#[test]
fn rewritten_datagrams_come_from_the_kernel_with_the_time_of_their_copies() {
    let arbiter = &mut running(true);
    for number in 1..4 {
        let copy = Sighting {
            hardware_time: number,
            ..sighting(number, 0)
        };
        let mut original = Sighting {
            marks: [1, 4],
            ..sighting(number, 0)
        };
        assert!(!arbiter.admits_copy(SENDER, copy, 0));
        assert!(arbiter.admits_original(SENDER, &mut original));
        assert_eq!(original.hardware_time, number);
    }
}

#[test]
fn no_copy_counts_before_the_start_after_an_overflow_or_after_the_stop() {
    let arbiter = &mut Arbiter::new(true);
    assert_eq!(play(arbiter, 0, "AaBb"), "ab");
    arbiter.start(0);
    assert_eq!(play(arbiter, 0, "CcD"), "cD");
    assert!(!arbiter.admits_copy(SENDER, sighting(0, 0), 1));
    arbiter.stop();
    arbiter.start(0);
    assert!(arbiter.is_owed(LONGEST_LAG) && !arbiter.is_owed(LONGEST_LAG + 2));
    assert_eq!(play(arbiter, 3, "Ede"), "e");
    assert!(!arbiter.is_owed(6));
}

#[test]
fn senders_beyond_the_limit_get_originals_until_one_falls_silent() {
    let arbiter = &mut running(true);
    for port in 0..MOST_SENDERS as u16 {
        assert!(arbiter.admits_original((SENDER.ip(), 2 + port).into(), &mut sighting(0, 0)));
    }
    assert_eq!(play(arbiter, 0, "AaBb"), "ab");
    assert_eq!(play(arbiter, SILENCE + 1, "CcDd"), "cD");
}

#[test]
fn copies_beyond_the_limit_overtake_nothing() {
    let (arbiter, last) = (&mut running(true), MOST_PENDING as u64 + 100);
    assert_eq!(play(arbiter, 0, "Aa"), "a");
    let copies = (1..=last).filter(|&it| arbiter.admits_copy(SENDER, sighting(it, 0), 0));
    let mut delivered = Vec::from_iter(copies);
    for number in 1..=last {
        assert!(number > 1 || !arbiter.admits_copy(SENDER, sighting(last + 1, 0), 0));
        let is_delivered = arbiter.admits_original(SENDER, &mut sighting(number, 0));
        delivered.extend(is_delivered.then_some(number));
    }
    assert!(delivered.into_iter().eq(1..=last));
}

#[test]
fn any_interleaving_delivers_each_datagram_once_and_in_order() {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut below = |limit: u64| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state % limit
    };
    let mut early = 0;
    for _ in 0..200 {
        // Few fingerprints make many datagrams alike.
        let (kinds, longest_run) = (
            [1, 2, 5, u64::MAX][below(4) as usize],
            [3, 40, 1500][below(3) as usize],
        );
        let sent = Vec::from_iter((0..3000).map(|_| below(kinds)));
        let (arbiter, mut delivered) = (&mut running(true), Vec::new());
        let (mut copies, mut originals) = (sent.iter(), sent.iter());
        while copies.len() + originals.len() > 0 {
            for &number in copies.by_ref().take(below(longest_run) as usize) {
                let is_delivered = arbiter.admits_copy(SENDER, sighting(number, 0), 0);
                delivered.extend(is_delivered.then_some(number));
                early += usize::from(is_delivered);
            }
            for &number in originals.by_ref().take(below(longest_run) as usize) {
                let is_delivered = arbiter.admits_original(SENDER, &mut sighting(number, 0));
                delivered.extend(is_delivered.then_some(number));
            }
        }
        assert!(
            delivered == sent,
            "{kinds} kinds, in runs of up to {longest_run}"
        );
    }
    assert!(early > 50_000, "{early}");
}
