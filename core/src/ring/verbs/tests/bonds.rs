//! Bonds, which these describe as the kernel would. `soft_roce_stacked` has real ones.

use super::discovery::{add_interface_without_a_gid, forge_sysfs};
use super::model::*;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::device::Nic;
use crate::ring::verbs;
use crate::stats::Reason;
use crate::sys::network::{Bond, Interface, InterfaceKind};

const LACP: Bond = Bond { active_port: None };
const ACTIVE_BACKUP: Bond = Bond {
    active_port: Some(9),
};

fn open_as(wire: &Wire, name: &str, bond: Bond) -> Result<Box<dyn Nic>, Reason> {
    let described = Interface {
        kind: InterfaceKind::Bond(bond),
        ..interface(name)
    };
    verbs::open(&described, wire.stats.clone()).map_err(Reason::from)
}

#[test]
fn the_device_of_one_port_does_not_serve_a_bond() {
    on_model("", "", |wire| {
        for bond in [LACP, ACTIVE_BACKUP] {
            let failure = open_as(wire, "near", bond).err();
            assert_eq!(failure, Some(Reason::InterfaceUnsuitable));
        }
    });
}

#[test]
fn a_card_that_joins_its_ports_serves_its_own_bond_only() {
    on_model_that_has("lag", |wire| {
        let mut nic = open_as(wire, "near", LACP).unwrap();
        install(&mut *nic, bound(NEAR));
        wire.peer(FAR, NEAR).send(&numbered(0)).unwrap();
        assert_eq!(from_ring(&mut *nic, 1), [numbered(0)]);

        add_interface_without_a_gid();
        assert_eq!(open_as(wire, "other", LACP).err(), Some(Reason::NoNicRing));
        forge_sysfs(
            "other",
            "mkdir -p lower_its-peer/device/infiniband/mlx5_bond_0",
        );
        assert!(open_as(wire, "other", LACP).is_ok());
    });
}

#[test]
fn only_tcp_is_steered_where_a_standby_port_can_double_frames() {
    on_model_that_has("lag", |wire| {
        let mut nic = open_as(wire, "near", ACTIVE_BACKUP).unwrap();
        for local in [NEAR, "239.1.2.3:7000"] {
            let refusal = nic.install(&bound(local), any_tag());
            assert_eq!(refusal, Err(Reason::InterfaceUnsuitable));
        }
        let key = FlowKey::connected(Protocol::Tcp, NEAR.parse().unwrap(), FAR.parse().unwrap());
        assert_eq!(nic.install(&key, any_tag()), Ok(()));
    });
}
