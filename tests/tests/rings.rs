//! Every UDP scenario prints the same transcript on each kind of ring as on Linux.

#[macro_use]
mod on_rings;

use sockaccel_tests::{RINGS, Suite};

const SUITE: Suite = Suite {
    program: RINGS,
    settings: &[],
};

include!(concat!(env!("OUT_DIR"), "/rings_tests.rs"));

/// A sample of the others. `tests/ring.sh model_ipoib` runs any.
mod on_ipoib {
    scenario!(words_both_ways: model_ipoib);
    scenario!(sizes_up_to_the_mtu: model_ipoib);
    scenario!(give_back_with_unread_datagrams: model_ipoib);
    scenario!(through_a_gateway: model_ipoib);
    scenario!(neighbour_changes_its_mac: model_ipoib);
    scenario!(fan_out: model_ipoib);
    scenario!(sending_with_a_ttl: model_ipoib);
    scenario!(sockperf_server: model_ipoib);
}
