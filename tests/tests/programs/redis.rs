use std::fs;

use sockaccel_tests::{Host, Process};

use crate::PORT;
use crate::trial::{self, Workload};

const REQUESTS: u64 = 50_000;
const CLIENTS: usize = 50;

fn ask(host: &Host, request: &str) -> String {
    let line = format!("redis-cli -p {PORT} {request}");
    Process::run(&mut trial::command(host, false, &line)).stdout
}

fn benchmark(tests: &str, requests: u64) -> String {
    format!("redis-benchmark -p {PORT} -t {tests} -c {CLIENTS} -n {requests} --csv")
}

struct Benchmark;

impl Workload for Benchmark {
    fn server(&self, _: &Host) -> String {
        format!("redis-server --port {PORT} --bind 127.0.0.1")
    }

    fn client(&self) -> String {
        benchmark("get,incr", REQUESTS)
    }

    fn check(&self, host: &Host, _: &str) -> u64 {
        assert_eq!(
            ask(host, "get counter:__rand_int__"),
            format!("{REQUESTS}\n")
        );
        let calls = ask(host, "info commandstats");
        assert!(
            calls.contains(&format!("cmdstat_get:calls={},", REQUESTS + 1)),
            "{calls}"
        );
        2 * REQUESTS
    }
}

crate::in_every_setup!(Benchmark);

/// Counts over one connection, with a BGSAVE halfway, and checks every reply.
fn count_across_a_save(host: &Host) {
    const HALF: usize = 2000;
    let increments = "incr checked\n".repeat(HALF);
    fs::write(
        host.path("requests"),
        format!("{increments}bgsave\n{increments}"),
    )
    .unwrap();
    let script = format!("exec redis-cli -p {PORT} <requests");
    let replies = Process::run(host.accelerated("sh").args(["-c", &script])).stdout;

    let mut expected: Vec<_> = (1..=2 * HALF).map(|count| count.to_string()).collect();
    expected.insert(HALF, "Background saving started".into());
    assert!(replies.lines().eq(&expected), "{replies}");
}

#[test]
fn bgsave_under_load() {
    let _alone = trial::take_all_cores();
    let host = Host::create();
    // The delay, in microseconds, keeps the child alive while the parent serves.
    let line = Benchmark.server(&host) + " --rdb-key-save-delay 200000";
    let server = host.serve(&mut trial::command(&host, true, &line));
    let endless = benchmark("incr", 1_000_000_000);
    let load = Process::start(&mut trial::command(&host, true, &endless));
    load.await_state("have all its flows borrowed", || {
        let stats = host.stats();
        let borrowed = stats.sockets().filter(|socket| socket.path == "local");
        (borrowed.count() == 2 * CLIENTS).then_some(())
    });

    count_across_a_save(&host);
    server.await_state("finish saving", || {
        let log = server.output().stdout;
        log.contains("Background saving terminated with success")
            .then_some(())
    });
    Process::run(host.plain("redis-check-rdb").arg("dump.rdb"));

    let ring_sends = || host.stats().total(|all| all.ring.sends);
    let (sends_before, before) = (ring_sends(), host.tcp_counters());
    load.await_state("go on over the ring", || {
        (ring_sends() > sends_before + REQUESTS).then_some(())
    });
    let segments = host.tcp_counters().segments - before.segments;
    assert!(segments <= 2 * CLIENTS as u64, "{segments} segments");
    let stats = host.stats();
    let never_given_back = (stats.sockets())
        .filter(|socket| socket.path == "local" && socket.counters.give_backs == 0);
    assert_eq!(never_given_back.count(), 2 * CLIENTS, "{stats:#?}");
}
