//! Every UDP scenario prints the same transcript on each kind of ring as on Linux.

fn check(ring: &str, name: &str, on_veth: &std::sync::OnceLock<String>) {
    sockaccel_tests::Suite::new("udp").compare(ring, name, on_veth);
}

include!(concat!(env!("OUT_DIR"), "/udp.rs"));
