//! Every C scenario prints the same transcript with the shim as without it.

use pretty_assertions::assert_str_eq;
use sockaccel_tests::{Host, Process, SCENARIOS};

fn compare(name: &str, layout: &str) {
    let linux = Process::run(Host::create().plain(SCENARIOS).args([name, layout]));
    let shim = Process::run(Host::create().accelerated(SCENARIOS).args([name, layout]));
    assert_str_eq!(linux.stdout, shim.stdout, "left: Linux, right: the shim");
    assert_str_eq!(linux.stderr, shim.stderr, "left: Linux, right: the shim");
}

macro_rules! scenario {
    ($name:ident: $($layout:ident)*) => {
        mod $name {
            $(#[test]
            fn $layout() {
                crate::compare(stringify!($name), stringify!($layout));
            })*
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/scenario_tests.rs"));
