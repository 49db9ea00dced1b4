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
