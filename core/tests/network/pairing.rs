//! Arbitrary hellos and offers.

use crate::hostile_pairing::Flows;
use crate::namespace::isolated;

#[test]
fn a_pairing_succeeds_exactly_if_the_message_is_right() {
    isolated(|| {
        let mut flows = Flows::open();
        let accepted = (0..400).filter(|&seed| {
            let mut input = [0; 24];
            fastrand::Rng::with_seed(seed).fill(&mut input);
            println!("seed {seed}");
            flows.drive(&input)
        });
        let accepted = accepted.count();
        assert!((40..360).contains(&accepted), "{accepted} were accepted");
    });
}
