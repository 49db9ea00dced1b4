//! The trials of `accel doctor`, with the real libraries and under the virtual machine's older kernel.

use super::model::*;
use crate::probe;
use crate::stats::Reason;

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn only_an_address_with_a_device_has_the_rdma_ring() {
    let tried = |address: &str| probe::rdma(address.parse().unwrap());
    assert_eq!(tried("192.0.2.2:0"), Ok(()));
    assert_eq!(tried("198.51.100.1:0"), Err(Reason::NoRdmaDevice));
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn an_older_verifier_takes_the_xdp_program() {
    let queues = probe::xdp(&interface("veth1")).map(|ring| ring.queues);
    assert_eq!(queues, Ok(1));
}
