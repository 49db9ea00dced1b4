//! Arbitrary terms, snapshots, segments and calls.

use fastrand::Rng;

use crate::hostile::drive;

#[test]
fn no_input_causes_a_panic_or_a_wrong_byte() {
    for seed in 0..1500 {
        let mut input = [0; 600];
        Rng::with_seed(seed).fill(&mut input);
        let run = std::panic::catch_unwind(|| drive(&input));
        assert!(run.is_ok(), "with the seed {seed}");
    }
}
