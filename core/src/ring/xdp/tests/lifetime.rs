//! Opening, being refused, and leaving nothing behind.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::wire::*;
use crate::ring::nic::device::Nic;
use crate::ring::xdp::open;
use crate::ring::xdp::socket::Socket;
use crate::ring::xdp::umem::Shape;
use crate::stats::{Reason, RingStats};
use crate::sys::await_condition;
use crate::sys::network::{Interface, InterfaceKind, xdp_program_on};

const DOCUMENTED: CapabilitySet = CapabilitySet::NET_RAW
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::BPF);
/// Tells a test that it is its own child, and which limit to run under.
const CHILD_MEMLOCK: &str = "XDP_TEST_CHILD_MEMLOCK";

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
        open(&near, false, RingStats::unpublished())
    });
    opener.join().unwrap().map_err(Reason::from)
}

#[test]
fn dropping_detaches_and_the_ring_can_be_opened_again_at_once() {
    let Some(wire) = Wire::new(4) else { return };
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

/// The limit is the whole process's, and the kill too, hence the child.
#[test]
fn a_process_fits_its_memlock_limit_and_takes_its_program_along_when_killed() {
    if let Ok(limit) = std::env::var(CHILD_MEMLOCK) {
        let limit = limit.parse().ok();
        setrlimit(
            Resource::Memlock,
            Rlimit {
                current: limit,
                maximum: limit,
            },
        )
        .unwrap();
        let mut opened = open_holding(DOCUMENTED);
        let steered = opened.as_mut().map(|nic| install(&mut **nic, bound(NEAR)));
        println!("\noutcome {:?}", steered.map(drop));
        // Until the parent kills us, or ends.
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let Some(wire) = Wire::new(1) else { return };
    let (kernel, peer) = (listen(NEAR), wire.peer(FAR, NEAR));
    for (limit, expected) in [(64 << 10, "Err(MemlockLimit)"), (4 << 20, "Ok(())")] {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--nocapture", "takes_its_program_along_when_killed"])
            .env(CHILD_MEMLOCK, limit.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let outcome =
            lines.find_map(|line| line.unwrap().strip_prefix("outcome ").map(String::from));
        let was_attached = ip("link show near").contains("xdp");
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(outcome.unwrap(), expected);
        assert_eq!(was_attached, expected == "Ok(())");
        assert!(program_goes());
        peer.send(b"kernel").unwrap();
        assert_eq!(from_kernel(&kernel), b"kernel");
    }
}

#[test]
fn each_capability_is_needed() {
    let Some(_wire) = Wire::new(1) else { return };
    for missing in DOCUMENTED {
        let opened = open_holding((DOCUMENTED - missing) | CapabilitySet::IPC_LOCK);
        assert_eq!(opened.err(), Some(Reason::NoPrivilege), "{missing:?}");
    }
}

#[test]
fn another_program_is_left_in_place() {
    let Some(wire) = Wire::new(1) else { return };
    let first = &mut *wire.open();
    install(first, bound(NEAR));
    assert_eq!(wire.try_open().err(), Some(Reason::ForeignXdpProgram));
    let id = xdp_program_on(&interface("near"));
    assert!(ip("link show near").contains(&format!("prog/xdp id {}", id.unwrap())));
    wire.peer(FAR, NEAR).send(b"still").unwrap();
    assert_eq!(from_ring(first, 1), [b"still"]);
}

#[test]
fn a_busy_queue_is_refused_and_the_others_are_let_go() {
    let Some(wire) = Wire::new(4) else { return };
    let (mut holder, _) = Socket::open(Shape::wanted(1514, 1), 2).unwrap();
    holder.make_queues().unwrap();
    holder.bind(interface("near").index, true).unwrap();
    assert_eq!(wire.try_open().err(), Some(Reason::QueueBusy));
    assert!(program_goes());
    drop(holder);
    assert_eq!(wire.open().check_health(), Ok(()));
}

#[test]
fn an_interface_that_is_unsuitable_down_or_gone_is_reported() {
    let Some(wire) = Wire::new(1) else { return };
    let other = Interface {
        kind: InterfaceKind::Other,
        ..interface("near")
    };
    let refused = open(&other, false, wire.stats.clone());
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
