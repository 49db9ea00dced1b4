//! Steering a connection that Linux has opened.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::wire::*;
use crate::proto::{FlowKey, Protocol};
use crate::ring::nic::device::Nic;
use crate::stats::Reason;
use crate::sys::await_condition;

fn pass_through_kernel(from: &mut TcpStream, to: &mut TcpStream, sent: &[u8], expected: &[u8]) {
    from.write_all(sent).unwrap();
    let mut received = vec![0; expected.len()];
    to.read_exact(&mut received).unwrap();
    assert_eq!(received, expected);
}

#[test]
fn a_tcp_rule_steers_its_connection_alone_until_it_is_removed() {
    let Some(wire) = Wire::isolated(1) else {
        return;
    };
    check_tcp_steering(&wire, &mut *wire.open());
}

/// What every kind of device has to do.
pub fn check_tcp_steering(wire: &Wire, nic: &mut dyn Nic) {
    for near in [NEAR, NEAR_V6] {
        let three_tuple = FlowKey::bound(Protocol::Tcp, near.parse().unwrap());
        assert_eq!(
            nic.install(&three_tuple, any_tag()),
            Err(Reason::RuleRefused)
        );

        let listener = TcpListener::bind(near).unwrap();
        let connect = || {
            let far_end = wire.at_far_end(|| TcpStream::connect(near)).unwrap();
            let (near_end, _) = listener.accept().unwrap();
            near_end.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
            (far_end, near_end)
        };
        let (mut peer, mut kernel) = connect();
        let (local, remote) = (kernel.local_addr().unwrap(), kernel.peer_addr().unwrap());

        let udp = [
            FlowKey::connected(Protocol::Udp, local, remote),
            bound(near),
        ];
        let udp = udp.map(|key| install(nic, key));
        pass_through_kernel(&mut peer, &mut kernel, b"not UDP", b"not UDP");
        udp.into_iter().for_each(|rule| nic.remove(rule));
        assert!(take_batch(nic).is_empty());

        let rule = install(nic, FlowKey::connected(Protocol::Tcp, local, remote));
        let (mut stranger, mut other) = connect();
        pass_through_kernel(&mut stranger, &mut other, b"another", b"another");
        let datagrams = listen(near);
        let same_ports = wire.peer(&remote.to_string(), near);
        same_ports.send(b"not TCP").unwrap();
        assert_eq!(from_kernel(&datagrams), b"not TCP");

        peer.write_all(b"steered").unwrap();
        assert!(await_condition(TEST_TIMEOUT, || {
            let batch = take_batch(nic);
            batch.iter().any(|(_, bytes)| bytes.ends_with(b"steered"))
        }));
        kernel.set_nonblocking(true).unwrap();
        assert!(kernel.peek(&mut [0]).is_err());
        kernel.set_nonblocking(false).unwrap();

        // The peer sends again what nobody has acknowledged.
        nic.remove(rule);
        pass_through_kernel(&mut peer, &mut kernel, b", back", b"steered, back");
        from_ring(nic, 0);
    }
}
