//! What Prometheus is told of servers that fork, and of containers.

use std::collections::BTreeMap;
use std::fs;

use sockaccel_tests::{Host, Process, accel, is_root, poll_for};

use crate::{accel_on, await_step, host};

struct Scrape(BTreeMap<String, u64>);

impl Scrape {
    fn of(host: &Host, options: &str) -> Self {
        let printed = Process::run(&mut accel_on(host, &format!("stats --prometheus{options}")));
        assert_eq!(printed.stderr, "");
        let mut samples = BTreeMap::new();
        for line in printed.stdout.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let earlier = samples.insert(series.into(), value.parse().unwrap());
            assert!(earlier.is_none(), "{series} is there twice");
        }
        Self(samples)
    }

    /// The samples whose series have all of `words`.
    fn values(&self, words: &[&str]) -> Vec<u64> {
        let samples = self
            .0
            .iter()
            .filter(|(series, _)| words.iter().all(|word| series.contains(word)));
        samples.map(|(_, &value)| value).collect()
    }

    fn bytes_sent(&self) -> u64 {
        self.values(&["process_sockets_", "bytes_sent"])
            .iter()
            .sum()
    }

    fn assert_follows(&self, earlier: &Self) {
        for (series, old) in earlier
            .0
            .iter()
            .filter(|(series, _)| series.contains("_total{"))
        {
            assert!(self.0.get(series) >= Some(old), "{series} fell from {old}");
        }
    }
}

fn go_on(host: &Host, step: &str) {
    fs::write(host.path(step), "").unwrap();
}

#[test]
fn the_bytes_of_workers_outlast_them_and_the_first_process() {
    let host = host();
    let steps = "connect worker one killed-worker two detach killed-worker worker three";
    let mut shell = host.plain("sh");
    let script = format!("\"$0\" run ./subject {steps}; exec sleep 120");
    let server = Process::start(shell.args(["-c", &script]).arg(accel()));
    let mut earlier = Scrape(BTreeMap::new());
    for (step, workers) in [("one", 1), ("two", 2), ("three", 4)] {
        await_step(&server, step);
        let (scrape, printed) = (Scrape::of(&host, ""), server.output().stdout);
        let sent = printed
            .lines()
            .filter_map(|line| line.strip_prefix("sent ")?.parse::<u64>().ok());
        assert_eq!(scrape.bytes_sent(), sent.sum::<u64>());
        assert!(scrape.values(&["sockets_ring_bytes_sent"])[0] >= 1000 * workers);
        assert_eq!(
            scrape.values(&["reason_closed", "listening"]),
            [workers + 1]
        );
        let on_kernel = scrape.values(&["sockets_kernel_bytes"]).iter().sum::<u64>();
        assert_eq!(
            scrape.values(&["reason_kernel_bytes"]).iter().sum::<u64>(),
            on_kernel
        );
        assert!(scrape.0.len() < 80, "{:#?}", scrape.0);
        scrape.assert_follows(&earlier);
        earlier = scrape;
        go_on(&host, step);
    }
    let is_empty = || fs::read_dir(host.path("stats")).unwrap().next().is_none();
    poll_for(|| is_empty().then_some(())).expect("a file is left");
}

#[test]
fn no_counter_falls_and_no_byte_is_lost_while_workers_come_and_go() {
    let host = host();
    let server = Process::start(&mut accel_on(
        &host,
        "run ./subject connect begin drop churn end",
    ));
    await_step(&server, "begin");
    let mut earlier = Scrape::of(&host, "");
    go_on(&host, "begin");
    server.await_state("end its work", || {
        let (is_done, scrape) = (
            server.output().stdout.contains("end"),
            Scrape::of(&host, ""),
        );
        scrape.assert_follows(&earlier);
        earlier = scrape;
        is_done.then_some(())
    });
    let last = Scrape::of(&host, "");
    assert_eq!(last.bytes_sent(), 2400);
    assert_eq!(last.values(&["process_closed_sockets"]), [3601]);
}

#[test]
fn containers_that_share_a_directory_and_a_pid_have_series_of_their_own() {
    if !is_root("containers are made of namespaces") {
        return;
    }
    let host = host();
    let containers = ["east", "west", "west"].map(|name| {
        let script = format!(
            "hostname {name}; ip link set lo up; exec \"$0\" run ./subject connect borrow end"
        );
        let mut unshare = host.plain("unshare");
        unshare.args("--net --pid --uts --kill-child --mount-proc sh -ec".split(' '));
        Process::start(unshare.arg(script).arg(accel()))
    });
    containers
        .iter()
        .for_each(|container| await_step(container, "end"));
    let scrape = Scrape::of(&host, "");
    assert_eq!(
        scrape.values(&["reason_open", "pid=\"1\"", "path=\"local\""]),
        [2; 3]
    );
    assert_eq!(
        scrape.values(&["process_count", "hostname=\"west\""]),
        [1; 2]
    );
    assert_eq!(scrape.values(&["sockaccel_socket_"]), [0; 0]);
    assert_eq!(
        Scrape::of(&host, " --detailed").values(&["socket_info"]),
        [1; 6]
    );
}
