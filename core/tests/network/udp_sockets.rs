//! Who has a UDP port.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketType, sockopt};
use sockaccel_core::sys::sock_diag::{UdpSocket, udp_sockets_on};

use crate::namespace::{isolated, named};

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn bind(local: &str, is_v6_only: bool) -> OwnedFd {
    let family = match address(local) {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let socket = rustix::net::socket(family, SocketType::DGRAM, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    if family == AddressFamily::INET6 {
        sockopt::set_ipv6_v6only(&socket, is_v6_only).unwrap();
    }
    rustix::net::bind(&socket, &address(local)).unwrap();
    socket
}

fn listed(socket: &OwnedFd) -> UdpSocket {
    let status = rustix::fs::fstat(socket).unwrap();
    let mut all = udp_sockets_on(700).unwrap().into_iter();
    let found = all.find(|it| it.owner.inode == status.st_ino).unwrap();
    assert_eq!(found.owner.uid, status.st_uid);
    found
}

#[test]
fn a_socket_could_receive_at_its_address_or_in_the_families_of_its_wildcard() {
    isolated(|| {
        for (local, is_v6_only, receives) in [
            ("0.0.0.0:700", false, [true, true, false]),
            ("[::ffff:0.0.0.0]:700", false, [true, true, false]),
            ("10.0.0.1:700", false, [true, false, false]),
            ("[::ffff:10.0.0.1]:700", false, [true, false, false]),
            ("239.1.1.1:700", false, [false, true, false]),
            ("[::]:700", false, [true, true, true]),
            ("[::]:700", true, [false, false, true]),
            ("[fd00::1]:700", false, [false, false, true]),
        ] {
            let found = listed(&bind(local, is_v6_only));
            assert_eq!((found.remote, found.interface), (None, None));
            let could = ["10.0.0.1", "239.1.1.1", "fd00::1"]
                .map(|destination| found.could_receive(destination.parse().unwrap(), None));
            assert_eq!(could, receives, "{found:?}");
        }
    });
}

#[test]
fn a_connected_socket_could_receive_only_from_its_peer() {
    isolated(|| {
        for (remote, hears) in [
            ("[::ffff:10.0.0.2]:9", [true, false, false]),
            ("[::ffff:10.0.0.2]:0", [true, true, false]),
        ] {
            let socket = bind("[::]:700", false);
            rustix::net::connect(&socket, &address(remote)).unwrap();
            let found = listed(&socket);
            assert_eq!(found.local, address("10.0.0.1:700"));
            assert!(found.could_receive(found.local.ip(), None));
            let could = ["10.0.0.2:9", "10.0.0.2:8", "10.0.0.3:9"]
                .map(|source| found.could_receive(found.local.ip(), Some(address(source))));
            assert_eq!(could, hears, "{found:?}");
        }
    });
}

#[test]
fn every_socket_of_the_port_is_listed_and_no_other() {
    isolated(|| {
        let near = named("near").index;
        let on_link = bind(&format!("[ff02::5%{near}]:700"), true);
        let _same: Vec<_> = (0..400).map(|_| bind("0.0.0.0:700", false)).collect();
        let _other = bind("0.0.0.0:701", false);
        assert_eq!(listed(&on_link).interface, Some(near));
        let counts = [700, 701, 702, 0].map(|port| udp_sockets_on(port).unwrap().len());
        assert_eq!(counts, [401, 1, 0, 0]);
    });
}
