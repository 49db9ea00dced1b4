//! The XDP ring for a process that has dropped its privileges.

use std::io::ErrorKind::ConnectionReset;
use std::io::Write;
use std::net::UdpSocket;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use rustix::process::{Resource, Rlimit, setrlimit};
use sockaccel_core::config;
use sockaccel_core::guardian::message::Order;
use sockaccel_core::guardian::{self, block_on};
use sockaccel_core::handover::Refusal;
use sockaccel_core::proto::tcp::Flags;
use sockaccel_core::proto::{FlowKey, Protocol};
use sockaccel_core::ring::nic::Obstacle;
use sockaccel_core::ring::nic::device::{Frames, Nic};
use sockaccel_core::ring::{FlowTag, xdp};
use sockaccel_core::stats::{self, Path, Reason, RingStats};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::{Errno, network};

use super::channel::request;
use super::flow::{Flow, read};
use super::hosts::{
    NEAR, TEST_TIMEOUT, as_nobody, eventually, guarded, in_doomed_child, on_peer, shell, unguarded,
};
use super::processes::{STEWARD, kill, the};

fn open(index: u32) -> Result<Box<dyn Nic>, Reason> {
    // Nothing can be published there.
    stats::publish_in("/dev/null/stats".into());
    let interface = network::interface(index).unwrap();
    let open = || {
        xdp::open(
            &interface,
            config::current(),
            false,
            RingStats::open(Path::Xdp, 0),
        )
    };
    let mut opened = Err(Obstacle::Starting);
    eventually(|| {
        opened = open();
        !matches!(opened, Err(Obstacle::Starting))
    });
    opened.map_err(Reason::from)
}

fn is_attached() -> bool {
    shell("ip link show near").contains("xdp")
}

fn install(nic: &mut dyn Nic, protocol: Protocol, flow: &Flow) -> Result<FlowKey, Reason> {
    let [local, peer] = flow.ends();
    let key = FlowKey::connected(protocol, local, peer);
    nic.install(&key, FlowTag::from_bits(1 << 16).unwrap())?;
    let Ok(contact) = guardian::present() else {
        return Ok(key);
    };
    let answer = block_on(contact.tenure.outcome(flow.tuple()));
    (answer.map(|_| key)).map_err(|failure| Refusal::from(failure).reason)
}

/// The peer's next bytes come to the ring.
fn assert_steered(nic: &mut dyn Nic, flow: &Flow) {
    (&flow.theirs).write_all(b"steered").unwrap();
    eventually(|| {
        let mut frames = Frames::new();
        nic.receive(&mut frames);
        frames.iter().any(|frame| {
            // SAFETY: the buffer is never given back.
            let packet = SlicedPacket::from_ethernet(unsafe { &*frame.bytes }).unwrap();
            matches!(packet.transport, Some(TransportSlice::Tcp(tcp))
                if tcp.payload() == b"steered" && tcp.source_port() == flow.ends()[1].port())
        })
    });
    assert_eq!(flow.socket().unread(), Ok(0));
}

/// The peer sends them again once `unsteer` has been called.
fn assert_steered_until(nic: &mut dyn Nic, flow: &Flow, unsteer: impl FnOnce(&mut dyn Nic)) {
    assert_steered(nic, flow);
    unsteer(nic);
    assert_eq!(read(&flow.ours).unwrap(), b"steered");
}

fn steer_and_unsteer(nic: &mut dyn Nic, flow: &Flow) {
    let _guarded = flow.enrol();
    let rule = install(nic, Protocol::Tcp, flow).unwrap();
    assert_steered_until(nic, flow, |nic| nic.remove(rule));
}

#[test]
fn nobody_receives_its_guarded_sockets_and_sends_with_no_locked_memory_of_its_own() {
    guarded(|| {
        let (current, maximum) = (Some(0), Some(0));
        setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
        let flows = Flow::of_every_kind();
        let peer = on_peer(|| UdpSocket::bind("10.0.0.2:9").unwrap());
        peer.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let mut frame = Vec::new();
        let far = on_peer(|| network::interface(12).unwrap().mac);
        let link = PacketBuilder::ethernet2(network::interface(NEAR).unwrap().mac, far);
        let datagram = link.ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(9, 9);
        datagram.write(&mut frame, b"sent").unwrap();

        as_nobody(|| {
            let nic = &mut *open(NEAR).unwrap();
            flows.iter().for_each(|flow| steer_and_unsteer(nic, flow));
            assert!(nic.queue(frame.len(), &mut |room| room.copy_from_slice(&frame)));
            nic.flush();
            assert_eq!(peer.recv(&mut [0; 9]).unwrap(), 4);
            assert_eq!(nic.check_health(), Ok(()));
        });
    });
}

#[test]
fn the_program_stays_while_rings_open_and_close() {
    guarded(|| {
        let id = || network::xdp_program_on(&network::interface(NEAR).unwrap());
        drop(as_nobody(|| open(NEAR).unwrap()));
        let first = id().unwrap();
        for mut nic in [0, 1].into_iter().map(|_| open(NEAR).unwrap()) {
            assert_eq!(nic.check_health(), Ok(()));
        }
        assert_eq!(id(), Some(first));
    });
}

#[test]
fn a_new_device_with_the_same_index_gets_a_new_program() {
    guarded(|| {
        drop(as_nobody(|| open(NEAR).unwrap()));
        shell(&format!(
            "ip link delete near
             ip link add near index {NEAR} up type veth peer name spare index 22
             ip link set spare up"
        ));
        eventually(|| network::interface(NEAR).unwrap().is_running);
        assert!(!is_attached());
        drop(as_nobody(|| open(NEAR).unwrap()));
        assert!(is_attached());
        // The trust is for one name.
        assert_eq!(as_nobody(|| open(22).err()), Some(Reason::NoPrivilege));
    });
}

#[test]
fn a_lent_packet_socket_cannot_be_made_to_receive() {
    guarded(|| {
        as_nobody(|| {
            let _nic = open(NEAR).unwrap();
            let option = |socket: &KernelSocket, name| socket.option((libc::SOL_SOCKET, name));
            let mut all = (0..32_768).map(KernelSocket);
            let lent = all.find(|it| option(it, libc::SO_DOMAIN) == Ok(libc::AF_PACKET));
            assert!(lent.unwrap().has_filter());
            assert_eq!(lent.unwrap().remove_filter(), Err(Errno::PERM));
        });
    });
}

#[test]
fn only_a_guarded_socket_is_steered_and_only_while_it_is_one() {
    guarded(|| {
        let flow = Flow::plain();
        as_nobody(|| {
            let nic = &mut *open(NEAR).unwrap();
            assert_eq!(install(nic, Protocol::Tcp, &flow), Err(Reason::NoPrivilege));
            let guarded = flow.enrol();
            assert_eq!(install(nic, Protocol::Udp, &flow), Err(Reason::NoPrivilege));
            install(nic, Protocol::Tcp, &flow).unwrap();
            assert_steered_until(nic, &flow, |_| block_on(guarded.release()));
        });
    });
}

#[test]
fn a_rule_does_not_pass_to_the_next_connection_with_the_same_ends() {
    guarded(|| {
        let flow = Flow::plain();
        as_nobody(|| {
            let (nic, _guarded) = (&mut *open(NEAR).unwrap(), flow.park());
            install(nic, Protocol::Tcp, &flow).unwrap();
            assert_steered(nic, &flow);
            flow.socket().disconnect().unwrap();
            let mut syn = flow.packet([0, 0], b"");
            syn[33] = Flags::SYN.0;
            guardian::inject(&syn).unwrap();
            // The guardian answers in order.
            let (tenure, watch) = (guardian::lender().unwrap(), request(Order::Watch, &flow));
            assert!(block_on(tenure.ask(watch, &[], &[])).is_ok());
            // The kernel has no socket for it.
            (&flow.theirs).write_all(b"unsteered").unwrap();
            let mut frames = Frames::new();
            nic.receive(&mut frames);
            // SAFETY: the buffers are never given back.
            assert!(!(frames.iter()).any(|it| unsafe { &*it.bytes }.ends_with(b"unsteered")));
            assert_eq!(read(&flow.theirs), Err(ConnectionReset));
        });
    });
}

#[test]
fn an_index_of_another_namespace_opens_nothing() {
    guarded(|| {
        on_peer(|| {
            shell(&format!(
                "ip link add near index {NEAR} up type veth peer name spare index 22
                 ip link set spare up"
            ));
            eventually(|| network::interface(NEAR).unwrap().is_running);
            assert_eq!(as_nobody(|| open(NEAR).err()), Some(Reason::NoPrivilege));
        });
        assert!(!is_attached());
    });
}

#[test]
fn a_ring_of_ones_own_outlasts_the_privileges() {
    unguarded(|| {
        assert_eq!(as_nobody(|| open(NEAR).err()), Some(Reason::NoPrivilege));
        let (flow, mut nic) = (Flow::plain(), open(NEAR).unwrap());
        as_nobody(|| {
            let rule = install(&mut *nic, Protocol::Tcp, &flow).unwrap();
            assert_steered_until(&mut *nic, &flow, |nic| nic.remove(rule));
            assert_eq!(nic.check_health(), Ok(()));
        });
    });
}

#[test]
fn a_killed_process_loses_its_rules_and_its_peer_is_reset() {
    guarded(|| {
        let borrow = |flow: &Flow| {
            let (mut nic, guarded) = (open(NEAR).unwrap(), flow.park());
            install(&mut *nic, Protocol::Tcp, flow).unwrap();
            (nic, guarded)
        };
        for is_privileged in [false, true] {
            let flow = Flow::plain();
            in_doomed_child(|| match is_privileged {
                true => borrow(&flow),
                false => as_nobody(|| borrow(&flow)),
            });
            assert_eq!(read(&flow.theirs), Err(ConnectionReset));
        }
    });
}

#[test]
fn a_killed_stewards_rules_last_until_the_ring_is_closed() {
    guarded(|| {
        let (flow, mut nic) = (Flow::plain(), as_nobody(|| open(NEAR).unwrap()));
        let _guarded = flow.enrol();
        install(&mut *nic, Protocol::Tcp, &flow).unwrap();
        kill(the(STEWARD));
        let health = nic.check_health().map_err(Reason::from);
        assert_eq!(health, Err(Reason::DeviceFailed));
        assert_steered(&mut *nic, &flow);
        drop(nic);
        assert_eq!(read(&flow.ours).unwrap(), b"steered");
    });
}
