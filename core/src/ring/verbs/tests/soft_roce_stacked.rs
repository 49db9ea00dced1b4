//! Real bonds and VLANs, which need the virtual machine of tests/soft-roce.sh.

use std::process::Command;

use super::model::*;
use crate::ring::verbs::{check_vlans, open};
use crate::stats::{Reason, RingStats};
use crate::sys::await_condition;

const UNSUITABLE: Option<Reason> = Some(Reason::InterfaceUnsuitable);

fn add_vlan(parent: &str, name: &str) {
    ip(&format!(
        "link add link {parent} name {name} up type vlan id 5"
    ));
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn a_bond_with_a_real_device_on_each_port_is_refused() {
    let reason = |name| open(&interface(name), RingStats::unpublished()).err();
    for (mode, bond) in [("active-backup", "standby"), ("802.3ad", "lacp")] {
        ip(&format!("link add name {bond} up type bond mode {mode}"));
        for port in [0, 1].map(|number| format!("{bond}{number}")) {
            ip(&format!(
                "link add name {port}-far up type veth peer name {port}"
            ));
            let device = [
                "link",
                "add",
                &format!("rxe-{port}"),
                "type",
                "rxe",
                "netdev",
                &port,
            ];
            assert!(
                Command::new("rdma")
                    .args(device)
                    .status()
                    .unwrap()
                    .success()
            );
            ip(&format!("link set {port} master {bond}"));
        }
        add_vlan(bond, "on-bond");
        ip(&format!("address add 203.0.113.1/24 dev {bond}"));
        // The kernel fills the GID table in the background.
        await_condition(TEST_TIMEOUT, || {
            reason(bond).map(Reason::from) != Some(Reason::NoNicRing)
        });
        for name in [bond, "on-bond"] {
            assert_eq!(reason(name).map(Reason::from), UNSUITABLE, "{name}");
        }
        for name in [format!("{bond}0"), format!("{bond}1"), bond.to_owned()] {
            ip(&format!("link delete {name}"));
        }
    }
}

/// The model's port is the bond itself, as that of a card which joins its ports is.
#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn a_vlan_on_a_joined_bond_sends_across_a_failover() {
    let variables = [("MODEL_NIC_TRAITS", "lag")];
    on_model_with(&variables, "", "", |wire| {
        ip("address flush dev near");
        ip("link set near down");
        ip("link set near name first");
        ip("link add name second type veth peer name nowhere");
        ip("link set nowhere up");
        ip("link add name near address 02:00:00:80:00:01 up type bond mode active-backup");
        ip("link set first master near");
        ip("link set second master near");
        add_vlan("near", "tagged");
        configure("tagged", 1, 2);
        wire.at_far_end(|| {
            ip("address flush dev far");
            add_vlan("far", "tagged");
            configure("tagged", 2, 1);
            await_running("tagged");
        });
        await_running("tagged");
        assert_eq!(open_on(wire, "near").err(), UNSUITABLE);

        let (mut nic, peer) = (open_on(wire, "tagged").unwrap(), wire.peer(FAR, NEAR));
        let refusal = nic.install(&bound(NEAR), any_tag()).err();
        assert_eq!(refusal, UNSUITABLE);
        for (number, active) in ["first", "second", "first"].into_iter().enumerate() {
            ip(&format!("link set near type bond active_slave {active}"));
            assert!(queue_datagram(
                &mut *nic,
                Some(5),
                (NEAR, FAR),
                &numbered(number)
            ));
            nic.flush();
        }
        assert_eq!(
            [from_kernel(&peer), from_kernel(&peer)],
            [0, 2].map(numbered)
        );
        assert_eq!(nic.check_health(), Ok(()));
    });
}

#[test]
#[ignore = "tests/soft-roce.sh runs it in a virtual machine"]
fn an_interface_with_a_vlan_on_it_is_refused() {
    on_model("", "", |wire| {
        assert_eq!(check_vlans(&interface("near")), Ok(()));
        add_vlan("near", "outer");
        await_running("outer");
        assert_eq!(open_on(wire, "near").err(), UNSUITABLE);
        drop(open_on(wire, "outer").unwrap());
        add_vlan("outer", "inner");
        for name in ["outer", "inner"] {
            assert_eq!(open_on(wire, name).err(), UNSUITABLE);
        }
    });
}
