//! What `accel stats` prints.

use std::os::unix::fs::symlink;
use std::{env, fs, io};

use serde_json::json;
use sockaccel_core::proto::Protocol;
use sockaccel_core::stats::{
    self, Counter, Path, ProcessCounter, Reason, RingCounter, RingStats, SocketCounter, SocketStats,
};

use crate::fixture::{Script, StatsDir, sound_file};

/// A socket whose counters are 1, 2, 3 and so on, times `scale`.
fn counted_socket(fd: i32, scale: u64) -> SocketStats {
    let socket = SocketStats::open(fd, Protocol::Tcp, Reason::NotBusy);
    for (&counter, value) in SocketCounter::ALL.iter().zip(1..) {
        socket.add(counter, value * scale);
    }
    socket
}

fn server() -> impl Sized {
    drop([counted_socket(9, 4), counted_socket(9, 6)]);
    let borrowed = counted_socket(7, 1_000_000);
    borrowed.set_addresses("127.0.0.1:80".parse().ok(), "127.0.0.1:5000".parse().ok());
    borrowed.set_on_ring(Path::Local);
    let kept = SocketStats::open(3, Protocol::Udp, Reason::PeerNotAccelerated);
    kept.set_addresses("[fe80::1%2]:53".parse().ok(), None);
    let ring = RingStats::open(Path::Local, 42);
    ring.add(RingCounter::Completions, 5);
    ring.add(RingCounter::DroppedStaleTag, 2);
    RingStats::open(Path::Local, 43).add(RingCounter::Batches, 8);
    RingStats::open(Path::Xdp, 0).add(RingCounter::DroppedChecksum, 9);
    stats::count(ProcessCounter::SpinHits, 11);
    stats::count(ProcessCounter::Sleeps, 12);
    (borrowed, kept, ring)
}

/// Fields may be added, so only those that are expected are compared.
fn assert_has(actual: &serde_json::Value, expected: serde_json::Value) {
    for (key, value) in expected.as_object().unwrap() {
        match value.is_object() {
            true => assert_has(&actual[key], value.clone()),
            false => assert_eq!(actual.get(key), Some(value), "{key} of {actual}"),
        }
    }
}

#[test]
fn json_has_the_published_fields() {
    let (script, dir) = (Script::new(server), StatsDir::new());
    let publisher = script.start(&dir);
    assert_eq!(dir.run(&["--json"]).json()["version"], 1);
    let process = dir.only_process();
    let program = env::current_exe().unwrap();
    let expected = json!({
        "pid": publisher.pid(), "uid": rustix::process::geteuid().as_raw(),
        "command": program.file_name().unwrap().to_str(),
        "spin_hits": 11, "sleeps": 12, "unlisted": 0,
        "closed": {
            "sockets": 2,
            "ring": {"bytes_sent": 10, "sends": 20, "bytes_received": 30, "receives": 40},
            "kernel": {"bytes_sent": 50, "sends": 60, "bytes_received": 70, "receives": 80},
            "send_would_block": 90, "receive_would_block": 100,
            "send_errors": 110, "receive_errors": 120, "borrows": 130, "give_backs": 140,
        },
        "closed_rings": {"rings": 2, "batches": 8},
    });
    assert_has(&process, expected);

    let [kept, borrowed] = &process["sockets"].as_array().unwrap()[..] else {
        panic!("{process}");
    };
    let expected = json!({
        "fd": 3, "protocol": "udp", "local": "[fe80::1%2]:53", "peer": null, "path": "kernel",
        "reason": Reason::PeerNotAccelerated.text(), "reason_code": "peer_not_accelerated",
        "ring": {"bytes_sent": 0}, "kernel": {"bytes_sent": 0}, "borrows": 0,
    });
    assert_has(kept, expected);
    let expected = json!({
        "fd": 7, "protocol": "tcp", "local": "127.0.0.1:80", "peer": "127.0.0.1:5000",
        "path": "local", "reason": null, "reason_code": null,
        "ring": {"bytes_sent": 1_000_000}, "kernel": {"receives": 8_000_000},
    });
    assert_has(borrowed, expected);
    let expected = json!({
        "path": "local", "partner_pid": 42, "completions": 5, "batches": 0, "doorbells_rung": 0,
        "rules": {"installed": 0, "removed": 0, "refused": 0},
        "drops": {"no_sink": 0, "stale_tag": 2, "sink_full": 0, "malformed": 0},
    });
    assert_has(&process["rings"][0], expected);
}

#[test]
fn the_table_shows_paths_traffic_and_reasons_in_80_columns() {
    let (script, dir) = (Script::new(server), StatsDir::new());
    let publisher = script.start(&dir);
    let view = dir.run(&[]).stdout;
    assert!(view.lines().all(|line| line.len() <= 80), "{view}");
    let words = view.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        &format!("(pid {}): 2 open sockets, 1 on a ring", publisher.pid()),
        "3 kernel 0 B 0 B 0 B 0 B udp [fe80::1%2]:53 why:",
        Reason::PeerNotAccelerated.text(),
        "7 local 1.0 MB 3.0 MB 5.0 MB 7.0 MB tcp 127.0.0.1:80 to 127.0.0.1:5000",
        "closed 10 B 30 B 50 B 70 B 2 sockets",
        "local ring with pid 42: 5 completions, 0 doorbells rung, 2 dropped (stale tag)",
        "5000 15000000 dropped (queue full), 16000000 dropped (unread)",
        "2 sockets 150 dropped (queue full), 160 dropped (unread)",
        "closed rings: 9 dropped (checksum)",
        "11 ended while spinning, 12 slept",
    ] {
        assert!(words.contains(expected), "no {expected:?} in\n{view}");
    }
}

#[test]
fn with_no_process_it_says_how_to_start_one() {
    let dir = StatsDir::new();
    assert!(dir.run(&[]).stdout.contains("accel run"));
    let empty = json!({"version": 1, "processes": []});
    assert_eq!(dir.run(&["--json"]).json(), empty);
    assert!(!dir.path.exists());
}

#[test]
fn processes_come_in_order_and_can_be_picked_by_pid() {
    let dir = StatsDir::new();
    let _live = [30, 4, 200].map(|pid| dir.plant(pid, &sound_file(pid)[..]));
    assert_eq!(dir.run(&["--json"]).pids(), [4, 30, 200]);
    let picked = dir.run(&["--json", "--pid", "200", "--pid", "4", "--pid", "5"]);
    assert_eq!(picked.pids(), [4, 200]);
    assert_eq!(picked.stderr, "accel: no stats for pid 5\n");
}

#[test]
fn a_name_with_quotes_and_escape_codes_stays_text() {
    const NAME: &str = "a\"b\\\x1b[2J\n\u{9b}1m\x7f\u{202e}é";
    let (script, dir) = (Script::new(|| counted_socket(3, 1)), StatsDir::new());
    let program = dir.parent.path().join(NAME);
    symlink(env::current_exe().unwrap(), &program).unwrap();
    let _publisher = script.start_as(&program, &dir);

    assert_eq!(dir.only_process()["command"], NAME);
    let json = dir.run(&["--json"]).stdout;
    assert!(
        !json.replace('\n', "").contains(char::is_control),
        "{json:?}"
    );
    let view = dir.run(&[]).stdout;
    let shown = r#"a\"b\\\u{1b}[2J\n\u{9b}1m\u{7f}\u{202e}é (pid"#;
    assert!(view.starts_with(shown), "{view:?}");
    let metrics = dir.run(&["--prometheus"]).stdout;
    let label = r#"command="a\"b\\\\u{1b}[2J\n\\u{9b}1m\\u{7f}\\u{202e}é","#;
    assert!(metrics.contains(label), "{metrics}");
    for format in ["--report", "--prometheus", "-vnetstat", "-vfull", "--zero"] {
        let printed = dir.run(&[format]);
        let text = (printed.stdout + &printed.stderr).replace('\n', "");
        assert!(
            text.contains("[2J") && !text.contains(char::is_control),
            "{text:?}"
        );
    }
}

#[test]
fn a_directory_that_cannot_be_read_is_an_error() {
    let dir = StatsDir::new();
    fs::write(&dir.path, "").unwrap();
    let output = dir.command().output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(message.contains(dir.path.to_str().unwrap()), "{message}");
}

#[test]
fn a_reader_that_leaves_early_is_no_error() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = StatsDir::new().command().stdout(writer).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}

#[test]
fn a_cause_is_shown_with_its_own_reason_only_and_stays_text() {
    let script = Script::new(|| {
        let blamed = |fd, cause| {
            let socket = SocketStats::open(fd, Protocol::Tcp, Reason::SocketOption);
            socket.set_cause(Reason::SocketOption, cause);
            socket
        };
        drop(["SO_PEEK_OFF", "O_ASYNC", "O_ASYNC"].map(|cause| blamed(9, cause)));
        let open = [blamed(3, "SO_RCVLOWAT\x1b"), blamed(4, "TCP_ULP")];
        open[1].set_on_kernel(Reason::Stdio);
        open
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let sockets = &dir.only_process()["sockets"];
    assert_eq!(sockets[0]["cause"], "SO_RCVLOWAT\x1b");
    assert_eq!(sockets[1].get("cause"), Some(&json!(null)));
    for format in ["-vsummary", "-vcalls", "--report"] {
        let text = dir.run(&[format]).stdout;
        assert!(
            text.contains(r"(SO_RCVLOWAT\u{1b})") && !text.contains("TCP_ULP"),
            "{text}"
        );
    }
    let report = dir.run(&["--report"]).stdout;
    let pair = report
        .split("  2 sockets:")
        .nth(1)
        .unwrap()
        .split("fix:")
        .next();
    assert!(
        pair.unwrap().contains("(O_ASYNC)") && report.contains("(SO_PEEK_OFF)"),
        "{report}"
    );
}
