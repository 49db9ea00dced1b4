use std::fs;

use sockaccel_tests::{Host, Process};

use crate::trial::{self, Workload};
use crate::{PORT, UPSTREAM_PORT};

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

fn info(host: &Host, field: &str) -> String {
    let all = ask(host, "info");
    let value = (all.lines()).find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap_or_default().into()
}

#[test]
fn replication() {
    const WRITES: u64 = 5000;
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let line = format!(
        "redis-server --port {UPSTREAM_PORT} --bind 127.0.0.1 --dbfilename master.rdb \
         --repl-diskless-sync-delay 0"
    );
    let _master = trial::serve(&host, UPSTREAM_PORT, &line);
    let write = |options| {
        let line = format!("redis-cli -p {UPSTREAM_PORT} {options}");
        trial::client(&host, &line)
    };
    // Half of the writes reach the replica in a snapshot, which a child of the master makes.
    write(format!("-r {WRITES} incr counter"));
    let line = format!(
        "{} --replicaof 127.0.0.1 {UPSTREAM_PORT}",
        Benchmark.server(&host)
    );
    let replica = trial::serve(&host, PORT, &line);
    // Asking a server would cost a connection each time.
    replica.await_state("load the snapshot", || {
        (replica.output().stdout.contains("Finished with success")).then_some(())
    });
    fs::write(
        host.path("requests"),
        "incr counter\nwait 1 0\n".repeat(WRITES as usize),
    )
    .unwrap();
    let script = format!("exec redis-cli -p {UPSTREAM_PORT} <requests");
    Process::run(host.accelerated("sh").args(["-c", &script]));

    assert_eq!(ask(&host, "get counter"), format!("{}\n", 2 * WRITES));
    // Three requests and their replies, and a command to the replica and its acknowledgement.
    trial::expect_off_the_kernel(&host, 8 * WRITES);
}

#[test]
fn publish_and_subscribe() {
    const MESSAGES: usize = 5000;
    const SUBSCRIBERS: usize = 3;
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let _server = trial::serve(&host, PORT, &Benchmark.server(&host));
    let greeting = "subscribe\nnews\n1\n";
    let subscribers = [(); SUBSCRIBERS].map(|()| {
        let line = format!("redis-cli -p {PORT} subscribe news");
        let subscriber = Process::start(&mut trial::command(&host, true, &line));
        subscriber.await_state("subscribe", || {
            (subscriber.output().stdout == greeting).then_some(())
        });
        subscriber
    });
    let numbered = |prefix| -> String { (0..MESSAGES).map(|n| format!("{prefix}{n}\n")).collect() };
    fs::write(host.path("requests"), numbered("publish news ")).unwrap();
    let script = format!("exec redis-cli -p {PORT} <requests");
    Process::run(host.accelerated("sh").args(["-c", &script]));

    let expected = greeting.to_owned() + &numbered("message\nnews\n");
    for subscriber in &subscribers {
        let received = subscriber.await_state("receive every message", || {
            Some(subscriber.output().stdout).filter(|text| text.len() >= expected.len())
        });
        assert!(received == expected, "{received}");
    }
    trial::expect_off_the_kernel(&host, ((2 + SUBSCRIBERS) * MESSAGES) as u64);
}

#[test]
fn io_threads() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let line = Benchmark.server(&host) + " --io-threads 2 --io-threads-do-reads yes";
    let _server = trial::serve(&host, PORT, &line);
    let messages = Benchmark.check(&host, &trial::client(&host, &Benchmark.client()));
    for field in [
        "io_threaded_reads_processed",
        "io_threaded_writes_processed",
    ] {
        assert!(info(&host, field).parse::<u64>().unwrap() > 0, "{field}");
    }
    trial::expect_off_the_kernel(&host, messages);
}
