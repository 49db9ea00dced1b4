//! The TCP scenarios that need a NIC print the same transcript on its rings as on Linux.

fn check(ring: &str, name: &str, on_veth: &std::sync::OnceLock<String>) {
    sockaccel_tests::Suite::new("tcp_nic").compare(ring, name, on_veth);
}

include!(concat!(env!("OUT_DIR"), "/tcp_nic.rs"));
