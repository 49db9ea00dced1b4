//! Steering rules, groups, wait sets and outcomes, in each view and format.

use std::collections::HashSet;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;
use sockaccel_core::proto::{FlowKey, Protocol};
use sockaccel_core::stats::{
    Counter, Listing, Path, Reason, RingCounter, RingStats, SocketCounter, SocketStats,
    WaitCounter, WaitSetStats,
};

use crate::fixture::{Script, StatsDir};

const ACCEL: &str = env!("CARGO_BIN_EXE_accel");

/// Descriptors 5 and 6 share a group and its steering rule, and 7 is on the kernel.
fn receiver() -> impl Sized {
    const GROUP: &str = "239.1.1.1:7000";
    let sockets = [5, 6, 7].map(|fd| {
        let socket = SocketStats::open(fd, Protocol::Udp, Reason::SharedPort);
        socket.set_addresses(GROUP.parse().ok(), None);
        socket.numbered(fd as usize + 10)
    });
    sockets[..2]
        .iter()
        .for_each(|socket| socket.set_on_ring(Path::Xdp));
    sockets[0].set_queues(300, 40);
    sockets[0].add(SocketCounter::RingReceives, 8);
    sockets[0].add(SocketCounter::RingBytesReceived, 800);
    sockets[0].add(SocketCounter::ReceiveWouldBlock, 5);
    sockets[0].add(SocketCounter::RingReceiveWouldBlock, 3);
    let ring = RingStats::open(Path::Xdp, 0).on_interface("eth0");
    let group = "239.1.1.1".parse().unwrap();
    let key = FlowKey::bound(Protocol::Udp, GROUP.parse().unwrap());
    let listings = [
        ring.list_sink(15, 2, &key),
        ring.list_sink(16, 2, &key),
        Listing::membership(15, group, None),
        Listing::membership(16, group, "10.0.0.9".parse().ok()),
    ];
    drop(Listing::membership(17, group, None));
    let set = WaitSetStats::open(4);
    set.describe(4, 2);
    (0..3).for_each(|_| set.count(WaitCounter::SpinHits));
    set.count(WaitCounter::Sleeps);
    (sockets, ring, listings, set)
}

fn assert_says(text: &str, expected: &str) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains(expected), "no {expected:?} in\n{text}");
}

#[test]
fn json_has_rules_with_their_sinks_groups_and_wait_sets() {
    let (script, dir) = (Script::new(receiver), StatsDir::new());
    let _publisher = script.start(&dir);
    let process = dir.only_process();
    let local = "239.1.1.1:7000";
    let sinks = json!([
        {"fd": 5, "local": local, "peer": null},
        {"fd": 6, "local": local, "peer": null},
    ]);
    let rule = json!({"tag": 2, "protocol": "udp", "local": local, "peer": null, "sinks": sinks});
    assert_eq!(process["rings"][0]["steering_rules"], json!([rule]));
    assert_eq!(process["rings"][0]["interface"], "eth0");
    let members = json!([{"fd": 5, "source": null}, {"fd": 6, "source": "10.0.0.9"}]);
    assert_eq!(
        process["groups"],
        json!([{"group": "239.1.1.1", "members": members}])
    );
    let set = &process["wait_sets"][0];
    assert_eq!(
        ["fd", "members", "spin_hits", "sleeps"].map(|key| &set[key]),
        [4, 2, 3, 1]
    );
    assert_eq!(process["closed"]["sockets"], 0);
}

#[test]
fn each_view_shows_its_part() {
    let (script, dir) = (Script::new(receiver), StatsDir::new());
    let publisher = script.start(&dir);
    for (view, expected) in [
        ("calls", "queued: 300 B to receive, 40 B to send"),
        (
            "calls",
            "ring receive 8 800 3 0 kernel send 0 0 0 0 kernel receive 0 0 2 0",
        ),
        (
            "rules",
            "xdp ring on eth0: 1 steering rule tag 2: udp 239.1.1.1:7000 sink: fd 5",
        ),
        ("rules", "sink: fd 6"),
        ("groups", "group 239.1.1.1: fd 5, fd 6 (from 10.0.0.9)"),
        ("waits", "epoll fd 4 (2 borrowed sockets) 3 1 75.0%"),
        (
            "netstat",
            &format!("udp xdp 300 40 239.1.1.1:7000 *:* 5 {}/", publisher.pid()),
        ),
        ("netstat", "udp kernel - - 239.1.1.1:7000 *:* 7"),
    ] {
        assert_says(&dir.run(&["--view", view]).stdout, expected);
    }
    let full = dir.run(&["--view", "full"]).stdout;
    let sockets = SocketCounter::ALL.iter().map(|counter| counter.name());
    for name in sockets.chain(RingCounter::ALL.iter().map(|counter| counter.name())) {
        assert_says(&full, &format!(" {name}="));
    }
}

#[test]
fn processes_are_selected_by_name_and_sockets_by_descriptor() {
    let (script, dir) = (Script::new(receiver), StatsDir::new());
    let publisher = script.start(&dir);
    let command = dir.only_process()["command"].clone();
    let named = dir.run(&[
        "--json",
        "--name",
        command.as_str().unwrap(),
        "--fd",
        "1,6-9",
    ]);
    assert_eq!(named.pids(), [publisher.pid()]);
    let process = &named.processes()[0];
    let descriptors = |list: &serde_json::Value| -> Vec<_> {
        (list.as_array().unwrap().iter())
            .map(|item| item["fd"].clone())
            .collect()
    };
    assert_eq!(descriptors(&process["sockets"]), [6, 7]);
    assert_eq!(descriptors(&process["groups"][0]["members"]), [6]);
    assert_eq!(
        descriptors(&process["rings"][0]["steering_rules"][0]["sinks"]),
        [6]
    );
    let missed = dir.run(&["--json", "--name", "other"]);
    assert!(missed.pids().is_empty());
    assert_eq!(
        missed.stderr,
        "accel: no stats for a process named \"other\"\n"
    );
}

#[test]
fn prometheus_gets_each_metric_once_with_its_samples_together() {
    let (script, dir) = (Script::new(receiver), StatsDir::new());
    let _publishers = [script.start(&dir), script.start(&dir)];
    let text = dir.run(&["--prometheus", "--detailed"]).stdout;
    let (mut seen, mut metric) = (HashSet::new(), "");
    for line in text.lines() {
        let (series, value) = line.rsplit_once(' ').unwrap();
        assert!(seen.insert(series), "{series} is there twice");
        if let Some(name) = series.strip_prefix("# TYPE ") {
            assert!(
                name.bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            );
            assert_eq!(
                value,
                if name.ends_with("_total") {
                    "counter"
                } else {
                    "gauge"
                }
            );
            metric = name;
        } else {
            assert!(series.starts_with(&format!("{metric}{{pid=")), "{line}");
            assert!(value.parse::<u64>().is_ok(), "{line}");
        }
    }
    for (metric, ending) in [
        ("socket_ring_bytes_received_total", r#"fd="5"} 800"#),
        ("process_sockets_ring_bytes_received_total", "} 800"),
        (
            "socket_info",
            r#"path="kernel",reason="shared_port",cause=""} 1"#,
        ),
        ("ring_sinks", r#"interface="eth0"} 2"#),
        ("wait_set_spin_hits_total", r#"fd="4"} 3"#),
        ("group_members", r#"group="239.1.1.1"} 2"#),
    ] {
        let start = format!("sockaccel_{metric}{{");
        let samples = text.lines().filter(|line| line.starts_with(&start));
        assert_eq!(
            samples.filter(|line| line.ends_with(ending)).count(),
            2,
            "{metric}"
        );
    }
}

#[test]
fn called_as_vma_stats_it_takes_that_tools_flags() {
    let (script, dir) = (Script::new(receiver), StatsDir::new());
    let publisher = script.start(&dir);
    let run = |flags: &str| {
        let mut command = Command::new(ACCEL);
        command.arg0("/usr/bin/vma_stats").arg("-k").arg(&dir.path);
        command.args(["-p", &publisher.pid().to_string(), "-i", "0.01"]);
        let output = command.args(flags.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(run("-c 2").matches("3 open sockets").count(), 2);
    assert_says(&run("-c 1 -v 2 -s 5"), "ring receive 8 800");
    assert_says(&run("-c 1 -v 2 -s 5 -d 2"), "ring receive 0 0");
    assert_says(&run("-c 1 -v 3"), "ring.bytes_received=800");
    assert_says(&run("-v 4"), "group 239.1.1.1");
    assert_says(&run("-v 5"), "Recv-Q");
    assert_says(&run("-c 1 -z -l 4"), "(zeroed)");
    assert_eq!(dir.only_process()["log_level"], "debug");
}

#[test]
fn libvmas_variable_names_the_directory_too() {
    let (script, dir) = (Script::new(receiver), StatsDir::new());
    let _publisher = script.start(&dir);
    let mut command = dir.command();
    command.env_remove("ACCEL_STATS_DIR");
    let output = command.env("VMA_STATS_SHMEM_DIR", &dir.path).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    assert_says(&text, "3 open sockets");
}

#[test]
fn the_report_goes_by_what_became_of_each_socket_and_not_by_its_closing() {
    let script = Script::new(|| {
        let live = |on_ring: bool, reasons: &[Reason]| {
            let socket = SocketStats::open(3, Protocol::Tcp, Reason::NotConnected);
            socket.add(SocketCounter::KernelBytesSent, 10);
            if on_ring {
                socket.set_on_ring(Path::Local);
                socket.add(SocketCounter::RingBytesSent, 100);
            }
            reasons
                .iter()
                .for_each(|&reason| socket.set_on_kernel(reason));
            socket
        };
        live(true, &[Reason::Closing]);
        live(true, &[Reason::PeerGaveBack]);
        live(true, &[Reason::SlowReader, Reason::Closing]);
        live(false, &[Reason::Tracked, Reason::Pairing]);
        live(false, &[Reason::Tracked, Reason::Closing]);
        live(false, &[Reason::NotBusy, Reason::Tracked])
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    dir.run(&["--zero"]);
    let report = dir.run(&["--report"]).stdout;
    for expected in [
        "6 sockets in 1 process 300 B went over rings (83.3%), and 60 B through the kernel.",
        "Accelerated 2 sockets: 200 B on the local ring, 20 B through the kernel",
        "then given back 1 socket: 100 B on the local ring, 10 B through the kernel",
        "[slow_reader]",
        "Not accelerated 3 sockets: 30 B through the kernel",
        &format!("[tracked] fix: {}", Reason::Tracked.advice().unwrap()),
    ] {
        assert_says(&report, expected);
    }
}

#[test]
fn an_rdma_ring_shows_its_opcodes_and_its_errors_in_words_even_once_closed() {
    let script = Script::new(|| {
        let [open, closed] = [(); 2].map(|()| RingStats::open(Path::Rdma, 0));
        open.add(RingCounter::OpEager, 7);
        open.add(RingCounter::OpFreeze, 2);
        open.add(RingCounter::ErrorRemoteAccess, 1);
        closed.add(RingCounter::ErrorNoAnswer, 1);
        (
            open,
            SocketStats::open(3, Protocol::Tcp, Reason::RdmaFailed),
        )
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let no_answer = "1 completion error (the peer's device does not answer)";
    for (options, expected) in [
        (
            "-vsummary",
            "7 eager receives, 1 completion error (the peer refused a write)",
        ),
        ("-vsummary", &format!("closed rings: {no_answer}")),
        ("--report", &format!("Rings: {no_answer}")),
        ("-vfull", "opcodes.freeze=2"),
    ] {
        assert_says(&dir.run(&[options]).stdout, expected);
    }
    for counter in RingCounter::ALL {
        let is_error = counter.name().starts_with("completion_errors.");
        assert_eq!(counter.error().is_some(), is_error, "{counter:?}");
    }
}

#[test]
fn top_without_a_terminal_names_the_alternative() {
    let output = Command::new(ACCEL).arg("top").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_says(
        &String::from_utf8(output.stderr).unwrap(),
        "accel stats --rates",
    );
}
