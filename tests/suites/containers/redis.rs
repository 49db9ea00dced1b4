//! Every reply is checked, and so are the kernel's counters.

use sockaccel_tests::{Host, Process, is_root};

use crate::node::{Node, run};

const REQUESTS: usize = 20_000;
const SERVER: &str = "redis-server --protected-mode no";
const NEEDS_ROOT: &str = "the guardian's service takes root";

fn counter(address: &str, step: usize) -> String {
    format!("redis-cli -h {address} -r {REQUESTS} incrby count {step}")
}

fn expect_counting(client: Process, step: usize, hosts: &[&Host]) {
    let replies = client.finish().stdout;
    assert!(
        replies
            .lines()
            .eq((1..=REQUESTS).map(|count| (count * step).to_string())),
        "{replies}"
    );
    for host in hosts {
        let kernel = host.tcp_counters();
        assert!(kernel.segments < REQUESTS as u64 / 20, "{kernel:?}");
    }
}

fn through_a_service_address(has_user_namespaces: bool) {
    if !is_root(NEEDS_ROOT) {
        return;
    }
    let node = Node::create();
    let [server, client] = ["10.9.0.1", "10.9.0.2"].map(|it| node.add_container("bridge0", it));
    run(&node.host, "ip address add 10.9.0.254/24 dev bridge0; echo 1 >/proc/sys/net/ipv4/ip_forward
        nft 'table ip services {
            chain in { type nat hook prerouting priority -100; ip daddr 10.96.0.1 dnat to 10.9.0.1; }
            chain out { type nat hook postrouting priority 100; masquerade fully-random; }; }'");
    run(&client, "ip route add default via 10.9.0.254");
    let _redis = server.serve(&mut node.confined(&server, 1001, has_user_namespaces, SERVER));
    let mut counting = node.confined(&client, 1002, has_user_namespaces, &counter("10.96.0.1", 1));
    expect_counting(Process::start(&mut counting), 1, &[&server, &client]);
}

#[test]
fn confined_containers() {
    through_a_service_address(false);
}

#[test]
fn containers_in_user_namespaces() {
    through_a_service_address(true);
}

#[test]
fn equal_addresses_never_cross() {
    if !is_root(NEEDS_ROOT) {
        return;
    }
    let node = Node::create();
    let pairs = ["bridge0", "bridge1", "bridge2"].map(|bridge| {
        let [server, client] = ["10.9.0.1", "10.9.0.2"].map(|it| node.add_container(bridge, it));
        run(
            &client,
            "echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range",
        );
        (
            server.serve(&mut node.confined(&server, 1001, false, SERVER)),
            server,
            client,
        )
    });
    let start = |(step, (_, _, client)): (usize, &(_, _, _))| {
        Process::start(&mut node.confined(client, 1001, false, &counter("10.9.0.1", step)))
    };
    let clients = Vec::from_iter((1..).zip(&pairs).map(start));
    for ((step, (_, server, client)), counting) in (1..).zip(&pairs).zip(clients) {
        expect_counting(counting, step, &[server, client]);
        assert_eq!(
            run(server, "redis-cli get count"),
            format!("{}\n", REQUESTS * step)
        );
    }
}

/// The proxy's own connection to Redis is not redirected.
#[test]
fn behind_a_redirecting_proxy() {
    let host = Host::create();
    run(&host, "ip address add 10.9.0.1 dev lo; ip route add 10.96.0.0/24 dev lo src 10.9.0.1
        nft 'table ip mesh {
        chain out { type nat hook output priority -100; ip daddr 10.96.0.1 tcp dport 6379 redirect to :15001; }; }'");
    let unprivileged = |line: &str| {
        let mut command = host.plain("setpriv");
        command
            .args(["--bounding-set", "-all", "--inh-caps", "-all"])
            .arg(sockaccel_tests::accel());
        command.arg("run").args(line.split(' '));
        command
    };
    let _redis = host.serve(&mut unprivileged(SERVER));
    let proxy = Process::start(&mut unprivileged(
        "socat TCP-LISTEN:15001,fork,nodelay TCP:127.0.0.1:6379,nodelay",
    ));
    proxy.await_state("listen", || {
        (!run(&host, "ss -Hlt sport = :15001").is_empty()).then_some(())
    });
    expect_counting(
        Process::start(&mut unprivileged(&counter("10.96.0.1", 1))),
        1,
        &[&host],
    );
}
