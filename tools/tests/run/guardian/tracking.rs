//! The host's rules, and flows that connection tracking follows or translates.

use std::net::{TcpListener, TcpStream};

use sockaccel_core::guardian::message::{Notice, Order, Request};
use sockaccel_core::guardian::{Connection, Tuple};
use sockaccel_core::handover::{Refusal, Sight};
use sockaccel_core::host::{Examiner, Marks, NOT_ADMITTED, PROOF_BEGUN};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::network::{self, Staleness};
use zerocopy::IntoBytes;

use super::channel::{Channel, request};
use super::flow::Flow;
use super::hosts::{NEAR, eventually, guarded, on_peer, shell, ungranted, unguarded};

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

/// `keep` says whether the flow has an entry.
fn check_findings(keep: impl Fn(Tuple) -> Result<bool, Refusal>) {
    let keep = |flow: &Flow| {
        // Where there is translation, the peer sees other ends than our socket does.
        let tuple = Connection::of(flow.socket()).unwrap().tuple();
        keep(tuple).map_err(|refusal| refusal.reason)
    };
    shell(TRACK);
    let flows = Flow::of_every_kind();
    for flow in &flows {
        assert_eq!(keep(flow), Ok(true), "{:?}", flow.ours);
    }
    assert_eq!(keep(&Flow::accepted("0.0.0.0:7000", "10.0.0.1")), Ok(false));

    shell(TRANSLATE);
    for flow in &flows {
        assert_eq!(keep(flow), Ok(true), "{:?}", flow.ours);
    }
    assert_eq!(keep(&Flow::plain()), Ok(true));
    for (host, peer) in [("10.0.0.1", "10.0.0.2"), ("[fd00::1]", "[fd00::2]")] {
        for flow in [redirected(host), Flow::connected(peer)] {
            assert_eq!(keep(&flow), Err(Reason::Translated));
        }
    }
    assert_eq!(
        shell("cat /proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"),
        "0"
    );
}

#[test]
fn the_guardian_keeps_tracked_flows_and_refuses_translated_ones() {
    guarded(|| {
        let channel = Channel::open();
        check_findings(|tuple| {
            let request = Request {
                deadline: u64::MAX,
                ..Request::new(Order::Prove, tuple)
            };
            Ok(channel.exchange([request.as_bytes(), &[]], &[])? > 0)
        })
    });
}

#[test]
fn a_privileged_process_does_so_itself() {
    unguarded(|| check_findings(|tuple| Ok(Examiner::keep(tuple)?.is_some())));
}

#[test]
fn asking_does_not_turn_tracking_on() {
    guarded(|| {
        let channel = Channel::open();
        for flow in Flow::of_every_kind() {
            channel.ask(Order::Prove, &flow, &[]).unwrap();
            flow.assert_carries_bytes();
        }
        assert_eq!(shell("cat /proc/sys/net/netfilter/nf_conntrack_count"), "0");
    });
}

#[test]
fn a_flow_is_admitted_once_the_kernel_has_sent_a_packet_of_it() {
    guarded(|| {
        let (flow, channel) = (Flow::plain(), Channel::open());
        let ttl = flow.ours.ttl().unwrap() as u8;
        let next_hop = network::neighbour(NEAR, flow.ends()[1].ip(), Staleness::Accepted)
            .unwrap()
            .unwrap();
        let (request, marks) = (
            request(Order::ProveSending, &flow),
            Marks {
                ttl,
                tos: 0,
                next_hop,
            },
        );
        let prove = || channel.say([request.as_bytes(), marks.as_bytes()], &[]);
        assert_eq!(
            [prove(), prove()],
            [PROOF_BEGUN, NOT_ADMITTED].map(|it| Err(it.into()))
        );
        eventually(|| {
            flow.assert_carries_bytes();
            prove().is_ok()
        });
    });
}

#[test]
fn a_change_of_rules_is_told_once_until_the_process_watches_again() {
    ungranted(|| {
        let (flow, channel) = (Flow::plain(), Channel::open());
        let changed = Some(Notice::Rules(Sight::Filtered));
        shell("nft add table inet first");
        assert_eq!(channel.notice(), changed);

        let witness = Channel::open();
        shell("nft add table inet second");
        assert_eq!(witness.notice(), changed);
        channel.send([request(Order::Watch, &flow).as_bytes(), &[]], &[]);
        assert_eq!(channel.next().map(|reply| reply.outcome()), Some(Ok(0)));
        assert_eq!(channel.notice(), changed);
    });
}
