//! What the operator's tools show of a program that runs with the built library.

mod bench;
mod doctor;
mod metrics;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use sockaccel_tests::{Host, Process, accel, c_program, poll_for};

/// A host with the program of subject.c in its directory.
fn host() -> Host {
    let host = Host::create();
    copy_subject(&host);
    host
}

fn copy_subject(host: &Host) {
    // Another process writes it: a file that a thread here had open could not be executed.
    Process::run(host.plain("cp").arg(c_program("subject")).arg("."));
}

fn accel_on(host: &Host, arguments: &str) -> Command {
    let mut command = host.plain(accel());
    command.args(arguments.split(' '));
    command
}

/// Waits until the subject is at the step that waits for the file `name`.
fn await_step(subject: &Process, name: &str) {
    subject.await_state(name, || {
        subject.output().stdout.contains(name).then_some(())
    });
}

fn assert_says(text: &str, expected: &str) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains(expected), "no {expected:?} in\n{text}");
}

fn await_no_reporter(host: &Host) {
    let is_reporters = |entry: fs::DirEntry| entry.file_type().unwrap().is_dir();
    let is_gone = || {
        !fs::read_dir(host.path("stats"))
            .unwrap()
            .flatten()
            .any(is_reporters)
    };
    poll_for(|| is_gone().then_some(())).expect("the reporter's directory is left behind");
}

#[test]
fn stats_shows_rules_groups_wait_sets_and_the_queues_of_a_stalled_program() {
    let host = host();
    let subject = Process::start(&mut accel_on(
        &host,
        "run --unread-ms 600000 ./subject connect borrow stall join end",
    ));
    await_step(&subject, "end");
    let process = subject.await_state("publish its queues", || {
        let text = Process::run(&mut accel_on(&host, "stats --json")).stdout;
        let process = serde_json::from_str::<Value>(&text).unwrap()["processes"][0].take();
        let has = |queue| {
            (process["sockets"].as_array().unwrap().iter()).any(|socket| socket[queue] == 123)
        };
        (has("receive_queue") && has("send_queue")).then_some(process)
    });
    let [sender, receiver, udp] = &process["sockets"].as_array().unwrap()[..] else {
        panic!("{process}");
    };
    assert!(sender["send_queue"] == 123 && receiver["receive_queue"] == 123);
    assert_eq!(sender["ring"]["receive_would_block"], 1);

    let rings = process["rings"].as_array().unwrap().iter();
    let rules: Vec<_> = rings
        .flat_map(|ring| ring["steering_rules"].as_array().unwrap())
        .collect();
    assert_eq!(rules.len(), 2, "{process}");
    for socket in [sender, receiver] {
        let sinks = json!([{"fd": socket["fd"], "local": socket["local"], "peer": socket["peer"]}]);
        assert!(rules.iter().any(|rule| rule["sinks"] == sinks), "{process}");
    }
    let groups = json!([
        {"group": "232.0.0.2", "members": [{"fd": udp["fd"], "source": "10.0.0.9"}]},
        {"group": "239.0.0.3", "members": [{"fd": udp["fd"], "source": null}]},
    ]);
    assert_eq!(process["groups"], groups);
    let set = &process["wait_sets"][0];
    assert!(
        set["members"] == 1 && set["sleeps"].as_u64() >= Some(1),
        "{process}"
    );
    assert!(process["poll"]["sleeps"].as_u64() >= Some(1), "{process}");
}

#[test]
fn a_socket_with_one_borrowed_sender_among_others_shows_the_path_of_most_bytes() {
    let host = host();
    let subject = Process::start(&mut accel_on(
        &host,
        "run ./subject one-sender alone many-senders crowded",
    ));
    for (step, path, reason) in [
        ("alone", "local", None),
        ("crowded", "kernel", Some("partly_borrowed")),
    ] {
        await_step(&subject, step);
        let stats = host.stats();
        let receiver = stats.sockets().next().unwrap();
        assert_eq!(
            (&*receiver.path, receiver.reason_code.as_deref()),
            (path, reason)
        );
        assert!(receiver.counters.ring.bytes_received > 0);
        fs::write(host.path(step), "").unwrap();
    }
}

#[test]
fn the_log_level_of_a_running_program_goes_up_and_down() {
    let host = host();
    let subject = Process::start(&mut accel_on(
        &host,
        "run ./subject connect up connect down connect",
    ));
    await_step(&subject, "up");
    assert_eq!(subject.output().stderr, "");
    Process::run(&mut accel_on(
        &host,
        "stats --name subject --log-level debug",
    ));
    fs::write(host.path("up"), "").unwrap();
    await_step(&subject, "down");
    let logged = subject.output().stderr;
    assert_says(&logged, "sockaccel: DEBUG");
    Process::run(&mut accel_on(
        &host,
        "stats --name subject --log-level warn",
    ));
    fs::write(host.path("down"), "").unwrap();
    assert_eq!(subject.finish().stderr, logged);
}

#[test]
fn top_shows_a_flow_in_a_terminal_and_leaves_it_as_it_was() {
    const IN_TERMINAL: &str = "{ for _ in $(seq 2400); do test -e quit && break; sleep 0.05; done; \
        echo q; } | script -qefc 'stty cols 80 rows 24; stty -g; \"$ACCEL\" top; stty -g' /dev/null";
    let host = host();
    let subject = Process::start(&mut accel_on(&host, "run ./subject connect borrow end"));
    await_step(&subject, "end");
    let mut shell = host.plain("sh");
    let top = Process::start(shell.args(["-c", IN_TERMINAL]).env("ACCEL", accel()));
    await_step(&top, "quit");
    fs::write(host.path("quit"), "").unwrap();
    let screen = top.finish().stdout;
    let modes = screen.lines().next().unwrap();
    assert!(
        screen.contains("subject") && screen.contains("local"),
        "{screen:?}"
    );
    assert_eq!(screen.matches(modes).count(), 2, "{screen:?}");
}

#[test]
fn the_report_covers_closed_sockets_and_children_however_the_program_ends() {
    for (ending, status) in [("", 0), (" die", 137)] {
        let host = host();
        let script = format!(
            "\"$0\" run --report ./subject child connect borrow close{ending} 2>report; echo $?"
        );
        // The shell stays, since the end of its group would take a reporter that is just starting.
        let mut shell = host.plain("sh");
        let shell = Process::start(
            shell
                .args(["-c", &(script + "; exec sleep 120")])
                .arg(accel()),
        );
        await_step(&shell, "\n");
        assert_eq!(shell.output().stdout, format!("{status}\n"));
        await_no_reporter(&host);
        let report = fs::read_to_string(host.path("report")).unwrap();
        assert_says(
            &report,
            "sockaccel report for subject: 6 sockets in 2 processes",
        );
        assert_says(&report, "Accelerated 2 sockets:");
        assert_says(&report, "Not accelerated 2 sockets: 4 B through the kernel");
        assert_says(&report, "[not_busy] fix: Reuse connections");
        assert!(!report.contains("Still running"), "{report}");
    }
}

#[test]
fn a_program_under_report_keeps_its_pid_and_one_without_sockets_is_told_so() {
    let host = Host::create();
    let shell = Process::start(accel_on(&host, "run --report sh -c").arg("echo $$"));
    await_step(&shell, "\n");
    await_no_reporter(&host);
    assert_eq!(shell.output().stdout, format!("{}\n", shell.id()));
    assert_says(&shell.finish().stderr, "No TCP or UDP socket was seen");
}

#[test]
fn a_program_that_does_not_start_gets_no_report() {
    let host = Host::create();
    let output = accel_on(&host, "run --report ./missing").output().unwrap();
    assert_eq!(output.status.code(), Some(127));
    assert_eq!(String::from_utf8(output.stderr).unwrap().lines().count(), 1);
    await_no_reporter(&host);
}

#[test]
fn the_stats_file_gets_the_counters_at_exit() {
    let host = host();
    for variable in ["ACCEL_STATS_FILE", "VMA_STATS_FILE"] {
        let mut command = accel_on(&host, "run ./subject connect borrow");
        let subject = Process::start(command.env(variable, "dump.%d"));
        let pid = subject.id();
        subject.finish();
        let dump = fs::read_to_string(host.path(&format!("dump.{pid}"))).unwrap();
        assert!(
            dump.starts_with(&format!("process pid={pid} command=\"subject\"")),
            "{dump}"
        );
        assert_says(&dump, "closed sockets=1 path=kernel reason=listening");
        let sockets = dump.lines().filter(|line| line.starts_with("socket fd="));
        let is_on_ring =
            |line: &&str| line.contains(" path=local ") && line.contains(" ring.bytes_sent=");
        assert_eq!(sockets.filter(is_on_ring).count(), 2, "{dump}");
    }
}

#[test]
fn a_refused_connect_is_told_from_a_connection_that_was_not_used() {
    let host = host();
    Process::run(&mut accel_on(
        &host,
        "run --stats-file dump ./subject refused connect close",
    ));
    let dump = fs::read_to_string(host.path("dump")).unwrap();
    assert_says(&dump, "closed sockets=2 path=kernel reason=not_connected");
    assert_says(&dump, "closed sockets=2 path=kernel reason=not_busy");
}

#[test]
fn every_form_of_call_is_counted_on_the_kernel() {
    let host = host();
    Process::run(&mut accel_on(
        &host,
        "run --stats-file dump ./subject connect forms",
    ));
    let dump = fs::read_to_string(host.path("dump")).unwrap();
    for count in [
        "kernel.bytes_sent=5",
        "kernel.bytes_received=5",
        "receive_would_block=1",
    ] {
        let matching = dump.split_whitespace().filter(|&field| field == count);
        assert_eq!(matching.count(), 2, "{count} in {dump}");
    }
}
