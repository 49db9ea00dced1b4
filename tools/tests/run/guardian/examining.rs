//! What the guardian, or a process with its privileges, makes of the host's rules.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType};
use sockaccel_core::guardian::Tuple;
use sockaccel_core::handover::Sight;
use sockaccel_core::host::{Examiner, Marks, PROOF_BEGUN, sight_of};
use sockaccel_core::proto::Protocol;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::filters::{RuleNotices, Watcher};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::network;
use sockaccel_core::sys::private_fd::PrivateFd;

use super::hosts::{NEAR, as_nobody, eventually, shell, unguarded};

const CHAIN: &str = "nft 'table ip test { chain out { type filter hook output priority 0; }; }'";

#[test]
fn rules_whose_verdict_changes_unnoticed_make_proofs_lapse() {
    unguarded(|| {
        let sight = || sight_of(Some(&Watcher::open(&[]).unwrap()));
        shell(&format!(
            "{CHAIN}; tc qdisc add dev near clsact; iptables-legacy -A OUTPUT -p udp --dport 1 -j DROP"
        ));
        let (recent, time) = (
            "-m recent --rcheck -j DROP",
            "-m time --weekdays Mon -j DROP",
        );
        let mut cases = Vec::new();
        for rule in [recent, time] {
            for tool in ["iptables-legacy", "ip6tables-legacy", "iptables-nft"] {
                cases.push(["-A", "-D"].map(|verb| format!("{tool} {verb} OUTPUT {rule}")));
            }
        }
        for rule in ["meta day 1", "meta hour 1-2", "meta time 1"] {
            let add = format!("nft add rule test out {rule} drop");
            cases.push([add, "nft flush chain test out".into()]);
        }
        for hook in ["ingress", "egress"] {
            let add = format!("tc filter add dev near {hook} bpf bytecode '1,6 0 0 0'");
            cases.push([add, format!("tc filter del dev near {hook}")]);
        }
        for [add, remove] in cases {
            assert_eq!(sight(), Sight::Filtered, "before {add}");
            shell(&add);
            assert_eq!(sight(), Sight::Unseen, "{add}");
            shell(&remove);
        }
        let mut watcher = Watcher::open(&[]).unwrap();
        shell("nft add rule test out meta day 1 drop");
        eventually(|| watcher.look().unwrap() && watcher.has_blind_spot());
    });
}

#[test]
fn lent_notices_show_nothing_of_a_rule() {
    unguarded(|| {
        let files = RuleNotices::lend().unwrap();
        shell(CHAIN);
        as_nobody(|| {
            let nftables = &files[1];
            assert!(nftables.with_socket(KernelSocket::remove_filter).is_err());
            assert_eq!(nftables.with_socket(|it| it.peek(&mut [0; 999])), Ok(16));
            let notices = RuleNotices::adopt(files).unwrap();
            assert_eq!([notices.take(), notices.take()], [Ok(true), Ok(false)]);
        });
    });
}

#[test]
fn lent_notices_give_no_order_even_when_root_writes_it() {
    unguarded(|| {
        let (kind, flags) = (libc::RTM_NEWLINK as u32, libc::NLM_F_REQUEST as u32);
        let take_down = [
            32,
            kind | flags << 16,
            0,
            0,
            0,
            NEAR,
            0,
            libc::IFF_UP as u32,
        ];
        let order = take_down.map(u32::to_ne_bytes).concat();
        let is_up_after = |socket: &PrivateFd| {
            socket.with(|fd| rustix::io::write(fd, &order)).unwrap();
            network::interface(NEAR).is_ok_and(|near| near.is_running)
        };
        eventually(|| network::interface(NEAR).unwrap().is_running);
        assert!(is_up_after(&RuleNotices::lend().unwrap()[0]));
        let own = PrivateFd::socket(AddressFamily::NETLINK, SocketType::RAW, None);
        assert!(!is_up_after(&own.unwrap()));
    });
}

#[test]
fn a_flow_with_two_values_of_tos_is_translated_only_if_a_rule_rewrites_them() {
    unguarded(|| {
        let socket = UdpSocket::bind("10.0.0.1:0").unwrap();
        socket.connect("10.0.0.2:9").unwrap();
        shell("ip neighbour replace 10.0.0.2 dev near lladdr 02:00:00:00:00:02");
        let (local, peer) = (socket.local_addr().unwrap(), socket.peer_addr().unwrap());
        let (tuple, mut examiner) = (Tuple::new(Protocol::Udp, local, peer), Examiner::default());
        let mut prove = |tos| {
            let mut ask = || {
                examiner.check_departure(
                    tuple,
                    NEAR,
                    Marks {
                        ttl: 64,
                        tos,
                        next_hop: [2, 0, 0, 0, 0, 2],
                    },
                )
            };
            assert_eq!(ask(), Err(PROOF_BEGUN));
            for sent in [0x20, 0x40] {
                let option = (libc::IPPROTO_IP, libc::IP_TOS);
                (KernelSocket(socket.as_raw_fd()).set_option(option, sent)).unwrap();
                socket.send(b"marked").unwrap();
            }
            ask().map_err(|refusal| refusal.reason)
        };
        assert_eq!([0x20, 0x40].map(&mut prove), [Ok(()); 2]);
        shell(&format!("{CHAIN}; nft add rule test out ip dscp set cs1"));
        assert_eq!(prove(0x40), Err(Reason::Translated));
    });
}
