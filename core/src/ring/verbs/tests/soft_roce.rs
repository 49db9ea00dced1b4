//! What needs the virtual machine of tests/soft-roce.sh: the real library, and 802.1Q.

use super::model::*;
use crate::ring::verbs::open;
use crate::stats::{Reason, RingStats};

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn the_real_library_finds_each_device_and_no_raw_packets() {
    let reason = |name| open(&interface(name), RingStats::unpublished()).err();
    let indices = ["veth0", "veth1"].map(|name| interface(name).index);
    ip("link add link veth0 name tagged up type vlan id 5");
    for name in ["veth0", "veth1", "tagged"] {
        assert_eq!(reason(name), Some(Reason::NoRawPackets), "{name}");
    }

    // In another namespace, the same index is another interface.
    let _wire = Wire::new(1).unwrap();
    assert!(indices.contains(&interface("near").index));
    assert_eq!(reason("near"), Some(Reason::NoNicRing));
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn a_vlan_steers_only_its_own_frames() {
    let report = on_model("", "", |wire| {
        let add_vlans = |parent: &str, host, peer| {
            ip(&format!("address flush dev {parent}"));
            for id in [5, 6] {
                ip(&format!(
                    "link add link {parent} name vlan{id} mtu 1400 type vlan id {id}"
                ));
                configure(&format!("vlan{id}"), host, peer);
                await_running(&format!("vlan{id}"));
            }
        };
        add_vlans("near", 1, 2);
        wire.at_far_end(|| add_vlans("far", 2, 1));
        let mut nic = open_on(wire, "vlan5").unwrap();
        assert_eq!(nic.largest_frame(), 1418);

        for (near, far, headers) in [(NEAR, FAR, 46), (NEAR_V6, FAR_V6, 66)] {
            let kernel = listen(near);
            install(&mut *nic, bound(near));
            let peer = wire.peer(far, near);
            let payload = vec![7; nic.largest_frame() - headers];
            let (host, _) = near.rsplit_once(':').unwrap();
            let host = host.trim_matches(['[', ']']);

            wire.at_far_end(|| ip(&format!("route add {host} dev vlan6")));
            peer.send(b"another VLAN").unwrap();
            assert_eq!(from_kernel(&kernel), b"another VLAN");

            wire.at_far_end(|| ip(&format!("route replace {host} dev vlan5")));
            peer.send(&payload).unwrap();
            let (_, bytes) = next_frame(&mut *nic);
            assert_eq!(bytes[12..16], [0x81, 0, 0, 5]);
            assert_eq!(bytes[headers..], payload);

            assert!(queue_datagram(&mut *nic, Some(5), (near, far), &payload));
            nic.flush();
            assert_eq!(from_kernel(&peer), payload);
        }
    });
    assert_eq!(report.unwrap()["received"], 2);
}
