//! Flows that connection tracking follows or translates.

use std::net::{TcpListener, TcpStream};

use sockaccel_core::guardian::{GuardedSocket, block_on};
use sockaccel_core::stats::Reason;

use super::flow::Flow;
use super::hosts::{as_nobody, guarded, on_peer, shell, unguarded};

const TRACK: &str = "nft 'table inet filter {
    chain input { type filter hook input priority 0; ct state invalid drop; }
    chain raw { type filter hook prerouting priority raw; tcp dport 7000 notrack; }
    chain raw_out { type filter hook output priority raw; tcp sport 7000 notrack; }
}'";

const TRANSLATE: &str = "nft 'table inet nat {
    chain in { type nat hook prerouting priority dstnat; tcp dport 7001 redirect to :7002; }
    chain out { type nat hook postrouting priority srcnat; meta l4proto tcp masquerade to :7003; }
}'";

fn redirected(host: &str) -> Flow {
    let listener = TcpListener::bind("[::]:7002").unwrap();
    let theirs = on_peer(|| TcpStream::connect(format!("{host}:7001")).unwrap());
    Flow::new(listener.accept().unwrap().0, theirs, listener)
}

fn check_refusals(failure: impl Fn(&Flow) -> Option<Reason>) {
    shell(TRACK);
    let flows = Flow::of_every_kind();
    for flow in &flows {
        assert_eq!(failure(flow), Some(Reason::Tracked), "{:?}", flow.ours);
    }
    assert_eq!(failure(&Flow::accepted("0.0.0.0:7000", "10.0.0.1")), None);

    shell("echo 1 >/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal");
    shell(TRANSLATE);
    for flow in &flows {
        assert_eq!(failure(flow), None, "{:?}", flow.ours);
    }
    assert_eq!(failure(&Flow::plain()), None);
    for (host, peer) in [("10.0.0.1", "10.0.0.2"), ("[fd00::1]", "[fd00::2]")] {
        assert_eq!(failure(&redirected(host)), Some(Reason::Translated));
        assert_eq!(failure(&Flow::connected(peer)), Some(Reason::Translated));
    }
}

#[test]
fn the_guardian_refuses_tracked_and_translated_flows() {
    guarded(|| {
        check_refusals(|flow| {
            as_nobody(|| {
                block_on(GuardedSocket::enrol(flow.socket()))
                    .err()
                    .map(|refusal| refusal.reason)
            })
        })
    });
}

#[test]
fn a_privileged_process_refuses_them_itself() {
    unguarded(|| {
        check_refusals(|flow| {
            block_on(GuardedSocket::enrol(flow.socket()))
                .err()
                .map(|refusal| refusal.reason)
        })
    });
}

#[test]
fn asking_does_not_turn_tracking_on() {
    guarded(|| {
        for flow in Flow::of_every_kind() {
            block_on(GuardedSocket::enrol(flow.socket())).unwrap();
            flow.assert_carries_bytes();
        }
        assert_eq!(shell("cat /proc/sys/net/netfilter/nf_conntrack_count"), "0");
    });
}
