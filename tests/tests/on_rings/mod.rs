//! Makes the tests of each scenario in the crate's `SUITE`: Linux's run, and one for each ring.

use std::sync::LazyLock;

use pretty_assertions::assert_str_eq;
use sockaccel_tests::can_use_nic_rings;

/// `on_veth` is Linux's transcript, which all NIC rings share.
pub fn compare(ring: &str, name: &str, on_veth: &LazyLock<String>) {
    let linux = match ring {
        "local" => crate::SUITE.transcript(ring, name, false),
        _ if can_use_nic_rings() => String::clone(on_veth),
        _ => return,
    };
    let ours = crate::SUITE.transcript(ring, name, true);
    assert_str_eq!(linux, ours, "{name}: Linux < > {ring}");
}

macro_rules! scenario {
    ($name:ident: $($ring:ident)*) => {
        mod $name {
            use std::sync::LazyLock;

            static ON_VETH: LazyLock<String> =
                LazyLock::new(|| crate::SUITE.transcript("xdp", stringify!($name), false));

            /// Tells a fault of the scenario from one of the shim.
            #[test]
            fn linux() {
                if sockaccel_tests::can_use_nic_rings() {
                    assert!(ON_VETH.ends_with("end\n"), "{}", *ON_VETH);
                }
            }

            $(#[test]
            fn $ring() {
                crate::on_rings::compare(stringify!($ring), stringify!($name), &ON_VETH);
            })*
        }
    };
}
