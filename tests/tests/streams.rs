//! Every TCP scenario prints the same transcript on the NIC rings as on Linux, with an
//! unaccelerated peer across a veth pair.

#[macro_use]
mod on_rings;

use sockaccel_tests::{STREAMS, Suite};

const SUITE: Suite = Suite {
    program: STREAMS,
    // Otherwise the kernel would carry every long stream.
    settings: &[("ACCEL_BORROW_BULK", "1")],
};

include!(concat!(env!("OUT_DIR"), "/streams_tests.rs"));

/// A sample of the others. `tests/scenario.sh NAME model_ipoib` runs any.
mod on_ipoib {
    scenario!(no_loss_ipv6_connected: model_ipoib);
    scenario!(give_back_all_ipv4_accepted: model_ipoib);
    scenario!(peer_changes_its_mac: model_ipoib);
    scenario!(redis_one_client: model_ipoib);
}
