//! The local ring between network namespaces: its own scenarios, and Redis in confined containers.

mod node;
mod redis;

fn check(ring: &str, name: &str, on_veth: &std::sync::OnceLock<String>) {
    sockaccel_tests::Suite::new("containers").compare(ring, name, on_veth);
}

include!(concat!(env!("OUT_DIR"), "/containers.rs"));
