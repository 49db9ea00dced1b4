//! Interfaces, routes, neighbours, and the monitor that watches them.

use std::net::IpAddr;

use sockaccel_core::sys::Errno;
use sockaccel_core::sys::network::RouteKind::{Local, Multicast, Other, Unicast};
use sockaccel_core::sys::network::*;

use crate::namespace::{eventually, ip, isolated, named};

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn to(destination: &str) -> RouteQuery {
    RouteQuery {
        protocol: sockaccel_core::proto::Protocol::Udp as u8,
        source: None,
        source_port: 4000,
        destination: destination.parse().unwrap(),
        interface: None,
        tos: 0,
        user: 0,
    }
}

#[test]
fn an_interface_has_its_kind_state_and_usable_addresses() {
    isolated(|| {
        ip("link set near mtu 1400\naddress add 10.9.0.1 peer 10.9.0.2 dev near");
        let near = named("near");
        let expected = Interface {
            index: near.index,
            name: "near".into(),
            kind: InterfaceKind::Veth,
            mac: [2, 0, 0, 0, 0, 1],
            mtu: 1400,
            is_running: true,
            addresses: ["10.0.0.1", "10.9.0.1", "fd00::1"].map(address).into(),
        };
        assert_eq!(near, expected);
        assert_eq!(interface(near.index), Ok(expected));
        assert_eq!(named("lo").kind, InterfaceKind::Loopback);
        for absent in [0, 9999, u32::MAX] {
            assert_eq!(interface(absent), Err(Errno::NODEV));
        }

        // With no carrier, a new address stays tentative.
        ip("link set far down\naddress add fd00::9/64 dev far");
        assert!(!named("near").is_running);
        assert!(named("far").addresses.is_empty());

        ip("link add switch type bridge\nlink set far master switch");
        assert_eq!(named("switch").kind, InterfaceKind::Other);
        assert_eq!(named("far").kind, InterfaceKind::Other);
    });
}

#[test]
fn a_list_of_many_parts_is_read_whole() {
    isolated(|| {
        let before = interfaces().unwrap().len();
        ip(&"link add type veth\n".repeat(20));
        assert_eq!(interfaces().unwrap().len(), before + 40);
    });
}

#[test]
fn a_route_has_its_kind_source_and_next_hop() {
    isolated(|| {
        ip("route add 10.1.0.0/16 via 10.0.0.7
            route add 10.2.0.0/16 via inet6 fd00::7 dev near
            route add 224.0.0.0/4 via 10.0.0.7
            route add fd01::/64 via fd00::7");
        let near = named("near").index;
        for (destination, kind, source, next_hop) in [
            ("10.0.0.2:9", Unicast, "10.0.0.1", "10.0.0.2"),
            ("[::ffff:10.0.0.2]:9", Unicast, "10.0.0.1", "10.0.0.2"),
            ("10.1.0.2:9", Unicast, "10.0.0.1", "10.0.0.7"),
            ("10.2.0.2:9", Unicast, "10.0.0.1", "fd00::7"),
            ("239.1.1.1:9", Multicast, "10.0.0.1", "239.1.1.1"),
            ("10.0.0.255:9", Other, "10.0.0.1", "10.0.0.255"),
            ("[fd00::2%77]:9", Unicast, "fd00::1", "fd00::2"),
            ("[fd01::2]:9", Unicast, "fd00::1", "fd00::7"),
            (
                &format!("[ff02::5%{near}]:9"),
                Multicast,
                "fd00::1",
                "ff02::5",
            ),
        ] {
            let expected = Route {
                kind,
                interface: near,
                source: address(source),
                next_hop: address(next_hop),
                mtu: None,
                is_mtu_locked: false,
                hop_limit: None,
            };
            assert_eq!(route(&to(destination)), Ok(expected), "{destination}");
        }
    });
}

#[test]
fn what_does_not_leave_the_host_is_local_or_other() {
    isolated(|| {
        ip("route add blackhole 10.3.0.0/16
            route add prohibit 10.4.0.0/16
            route add unreachable 10.5.0.0/16");
        for destination in ["10.0.0.1:9", "127.0.0.1:9", "[fd00::1]:9", "[::1]:9"] {
            assert_eq!(route(&to(destination)).unwrap().kind, Local);
        }
        for destination in [
            "10.3.0.1:9",
            "10.4.0.1:9",
            "10.5.0.1:9",
            "10.6.0.1:9",
            "[fd09::1]:9",
        ] {
            assert_eq!(
                route(&to(destination)).unwrap().kind,
                Other,
                "{destination}"
            );
        }
    });
}

#[test]
fn a_route_has_its_mtu_and_hop_limit() {
    isolated(|| {
        ip("route add 10.1.0.0/16 via 10.0.0.7 mtu 1300 hoplimit 9
            route add fd01::/64 via fd00::7 mtu 1300 hoplimit 9");
        for destination in ["10.1.0.2:9", "[fd01::2]:9"] {
            let found = route(&to(destination)).unwrap();
            assert_eq!((found.mtu, found.hop_limit), (Some(1300), Some(9)));
        }
    });
}

#[test]
fn every_part_of_a_query_reaches_the_routing_rules() {
    isolated(|| {
        ip("address add 10.0.0.3/24 dev near\nroute add default via 10.0.0.7 table 7");
        let plain = to("10.0.0.2:9");
        let source = Some(address("10.0.0.3"));
        let interface = Some(named("near").index);
        for (selector, query) in [
            ("from 10.0.0.3", RouteQuery { source, ..plain }),
            ("oif near", RouteQuery { interface, ..plain }),
            ("tos 0x10", RouteQuery { tos: 0x10, ..plain }),
            (
                "sport 5",
                RouteQuery {
                    source_port: 5,
                    ..plain
                },
            ),
            ("ipproto udp dport 6 uidrange 0-0", to("10.0.0.2:6")),
        ] {
            ip(&format!("rule add {selector} table 7"));
            let next_hops = [query, plain].map(|query| route(&query).unwrap().next_hop);
            assert_eq!(
                next_hops,
                ["10.0.0.7", "10.0.0.2"].map(address),
                "{selector}"
            );
        }
        for (given, used) in [
            ("10.0.0.3", "10.0.0.3"),
            ("::", "10.0.0.1"),
            ("239.1.1.1", "10.0.0.1"),
        ] {
            let source = Some(address(given));
            let found = route(&RouteQuery { source, ..plain }).unwrap();
            assert_eq!(found.source, address(used));
        }
    });
}

#[test]
fn only_a_neighbour_that_needs_no_check_is_given() {
    isolated(|| {
        let near = named("near").index;
        for peer in ["10.0.0.2", "fd00::2"] {
            assert_eq!(
                neighbour::<6>(near, address(peer), Staleness::Accepted),
                Ok(None)
            );
            for (state, is_given) in [
                ("stale", false),
                ("reachable", true),
                ("permanent", true),
                ("noarp", true),
                ("failed", false),
            ] {
                ip(&format!(
                    "neighbour replace {peer} dev near lladdr 2:0:0:0:0:9 nud {state}"
                ));
                let expected = is_given.then_some([2, 0, 0, 0, 0, 9]);
                let found = |staleness| neighbour(near, address(peer), staleness);
                assert_eq!(found(Staleness::Withheld), Ok(expected), "{state}");
                assert_eq!(
                    found(Staleness::Accepted).unwrap().is_some(),
                    state != "failed"
                );
            }
        }
    });
}

#[test]
fn the_monitor_says_what_to_read_again() {
    isolated(|| {
        let monitor = Monitor::open().unwrap();
        for (change, interfaces) in [
            ("route add 10.1.0.0/16 via 10.0.0.7", false),
            ("route add fd01::/64 via fd00::7", false),
            ("rule add dport 5 table 7", false),
            ("-6 rule add dport 5 table 7", false),
            ("nexthop add id 1 via 10.0.0.7 dev near", false),
            ("neighbour add 10.0.0.2 dev near lladdr 2:0:0:0:0:9", false),
            ("address add 10.0.0.3/24 dev near", true),
            ("address del fd00::1/64 dev near", true),
            ("link set near mtu 1400", true),
        ] {
            eventually(|| monitor.drain() == Changes::default());
            ip(change);
            let expected = Changes {
                interfaces,
                next_hops: true,
            };
            assert_eq!(monitor.drain(), expected, "{change}");
        }
    });
}

#[test]
fn lost_news_counts_as_every_change() {
    isolated(|| {
        let monitor = Monitor::open().unwrap();
        // SAFETY: the monitor outlives this use.
        let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(monitor.fd()) };
        rustix::net::sockopt::set_socket_recv_buffer_size(socket, 1).unwrap();
        for host in 0..20 {
            ip(&format!("route add 10.1.0.{host} via 10.0.0.7"));
        }
        assert!(monitor.drain().interfaces);
        assert_eq!(monitor.drain(), Changes::default());
    });
}
