//! Opening, being refused, and leaving nothing behind.

use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::wire::*;
use crate::ring::bpf::diverter::Diverter;
use crate::ring::bpf::{self, is_proof_of_privilege};
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::Nic;
use crate::stats::{Reason, RingStats};
use crate::sys::await_condition;
use crate::sys::network::{Interface, InterfaceKind, xdp_program_on};

const DOCUMENTED: CapabilitySet = CapabilitySet::NET_RAW
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::BPF);

fn program_goes() -> bool {
    await_condition(TEST_TIMEOUT, || !ip("link show near").contains("xdp"))
}

fn open_holding(capabilities: CapabilitySet) -> Result<Box<dyn Nic>, Reason> {
    let near = interface("near");
    let opener = std::thread::spawn(move || {
        let sets = CapabilitySets {
            effective: capabilities,
            permitted: capabilities,
            inheritable: CapabilitySet::empty(),
        };
        set_capabilities(None, sets).unwrap();
        let nic = open_alone(&near, RingStats::unpublished())?;
        Diverter::new(near.index, near.mac, nic.ring_buffer().unwrap()).unwrap();
        Ok::<_, Obstacle>(nic)
    });
    opener.join().unwrap().map_err(Reason::from)
}

#[test]
fn dropping_detaches_and_the_ring_can_be_opened_again_at_once() {
    let Some(wire) = Wire::isolated(4) else {
        return;
    };
    let (kernel, peer) = (listen(NEAR), wire.peer(FAR, NEAR));
    for _ in 0..3 {
        let nic = &mut *wire.open();
        install(nic, bound(NEAR));
        peer.send(b"ring").unwrap();
        assert_eq!(from_ring(nic, 1), [b"ring"]);
    }
    assert!(program_goes());
    peer.send(b"kernel").unwrap();
    assert_eq!(from_kernel(&kernel), b"kernel");
}

#[test]
fn each_seat_gets_its_own_frames_and_takes_only_its_own_rules_along() {
    let Some(wire) = Wire::isolated(4) else {
        return;
    };
    let attachment = wire.attach();
    let ends = ["10.0.0.1:7000", "10.0.0.1:7001", "10.0.0.1:7002"];
    let mut nics = Vec::from_iter(ends.map(|end| {
        let mut nic = wire.join(&attachment);
        install(&mut *nic, bound(end));
        (nic, end, listen(end), wire.peer("10.0.0.2:0", end))
    }));
    while !nics.is_empty() {
        (nics.iter()).for_each(|(_, end, _, peer)| _ = peer.send(end.as_bytes()).unwrap());
        for (nic, end, ..) in &mut nics {
            assert_eq!(from_ring(&mut **nic, 1), [end.as_bytes()]);
            ends.iter()
                .filter(|&other| other != end)
                .for_each(|other| nic.remove(bound(other)));
        }
        let (nic, _, kernel, peer) = nics.remove(0);
        drop(nic);
        // It gets the same slot.
        let successor = &mut *wire.join(&attachment);
        peer.send(b"kernel").unwrap();
        assert_eq!(from_kernel(&kernel), b"kernel");
        assert!(take_batch(successor).is_empty());
    }
    assert!(attachment.is_on(&interface("near")));
}

#[test]
fn only_an_xdp_program_proves_privilege() {
    let Some(_wire) = Wire::isolated(1) else {
        return;
    };
    let proves = |file: crate::sys::private_fd::PrivateFd| {
        file.with(|fd| Ok(is_proof_of_privilege(fd))).unwrap()
    };
    let programs = bpf::FileArray::of_programs(1).unwrap();
    assert!(proves(bpf::proof_of_privilege().unwrap()));
    assert!(!proves(bpf::socket_filter::load_entry(&programs).unwrap()));
    assert!(!proves(programs.0));
}

#[test]
fn each_capability_is_needed() {
    let Some(_wire) = Wire::isolated(1) else {
        return;
    };
    drop(open_holding(DOCUMENTED).unwrap());
    for missing in DOCUMENTED {
        let opened = open_holding(DOCUMENTED - missing);
        assert_eq!(opened.err(), Some(Reason::NoPrivilege), "{missing:?}");
    }
}

#[test]
fn another_program_is_left_in_place() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let first = &mut *wire.open();
    install(first, bound(NEAR));
    assert_eq!(wire.try_open().err(), Some(Reason::ForeignXdpProgram));
    let id = xdp_program_on(&interface("near"));
    assert!(ip("link show near").contains(&format!("prog/xdp id {}", id.unwrap())));
    wire.peer(FAR, NEAR).send(b"still").unwrap();
    assert_eq!(from_ring(first, 1), [b"still"]);
}

#[test]
fn an_interface_that_is_unsuitable_down_or_gone_is_reported() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    let other = Interface {
        kind: InterfaceKind::Other,
        ..interface("near")
    };
    let refused = open_alone(&other, wire.stats.clone());
    assert_eq!(
        refused.map_err(Reason::from).err(),
        Some(Reason::InterfaceUnsuitable)
    );

    let mut nic = wire.open();
    ip("link set near down");
    assert_eq!(
        nic.check_health().map_err(Reason::from),
        Err(Reason::LinkDown)
    );
    assert_eq!(wire.try_open().err(), Some(Reason::LinkDown));
    ip("link delete near");
    assert_eq!(
        nic.check_health().map_err(Reason::from),
        Err(Reason::DeviceFailed)
    );
}
