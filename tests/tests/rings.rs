//! Every UDP scenario prints the same transcript on each kind of ring as on Linux.

#[macro_use]
mod on_rings;

use sockaccel_tests::{RINGS, Suite};

const SUITE: Suite = Suite {
    program: RINGS,
    settings: &[],
};

include!(concat!(env!("OUT_DIR"), "/rings_tests.rs"));
