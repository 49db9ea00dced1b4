//! The library as a file, and under a bare LD_PRELOAD.

use std::collections::BTreeSet;
use std::process::Command;

use sockaccel_tests::{Host, Process, c_program, library};

fn exports_of(path: &str) -> BTreeSet<String> {
    let table = Process::run(Command::new("nm").args(["--dynamic", "--defined-only", path])).stdout;
    (table.lines())
        .filter_map(|line| Some(line.rsplit(' ').next()?.split('@').next()?.to_owned()))
        .collect()
}

#[test]
fn exports_only_names_of_libc_and_liburing() {
    let libc = Process::run(Command::new("cc").arg("-print-file-name=libc.so.6")).stdout;
    let ours = exports_of(library().to_str().unwrap());
    assert!(
        ours.contains("read") && ours.contains("epoll_wait"),
        "{ours:?}"
    );
    let mut foreign = &ours - &exports_of(libc.trim_end());
    // They came with glibc 2.39.
    foreign.retain(|name| !name.starts_with("pidfd_spawn"));
    foreign.retain(|name| !name.starts_with("io_uring_"));
    assert!(foreign.is_empty(), "{foreign:?}");
}

/// Plays ping-pong between two processes. Says whether the kernel carried it, and what was printed.
fn play_with(settings: &[(&str, &str)]) -> (bool, String) {
    let host = Host::create();
    let output = Process::run(
        host.plain(c_program("tcp"))
            .arg("round_trips_on_any_path")
            .env("LD_PRELOAD", library())
            .envs(settings.iter().copied()),
    );
    let round_trips: u64 = output.stdout.lines().next().unwrap().parse().unwrap();
    (host.tcp_counters().segments >= round_trips, output.stderr)
}

#[test]
fn accelerates_in_silence() {
    assert_eq!(play_with(&[]), (false, String::new()));
}

#[test]
fn borrows_at_once_when_asked() {
    assert_eq!(
        play_with(&[("ACCEL_BORROW_AFTER", "0")]),
        (false, String::new())
    );
}

#[test]
fn accelerates_without_spinning() {
    assert_eq!(play_with(&[("ACCEL_SPIN_US", "0")]), (false, String::new()));
}

#[test]
fn accelerates_with_nowhere_to_publish_counters() {
    assert_eq!(
        play_with(&[("ACCEL_STATS_DIR", "/dev/null/stats")]),
        (false, String::new())
    );
}

#[test]
fn stays_on_the_kernel_when_turned_off() {
    for variable in ["ACCEL_ENABLE", "ACCEL_LOCAL"] {
        assert_eq!(
            play_with(&[(variable, "0")]),
            (true, String::new()),
            "{variable}"
        );
    }
}

#[test]
fn bad_setting_gets_one_message_and_no_acceleration() {
    for (variable, value) in [
        ("ACCEL_BORROW_AFTER", "soon"),
        ("ACCEL_RULES", "use nothing"),
    ] {
        let (is_on_kernel, message) = play_with(&[(variable, value)]);
        assert!(is_on_kernel, "{variable}");
        assert!(
            message.lines().count() == 1 && message.contains(variable),
            "{message}"
        );
    }
}

/// Prints TCP_NODELAY of both ends of a busy flow, and the CPUs of each other thread.
const SHOW_TUNING: &str = r#"
import os, socket
listener = socket.create_server(("127.0.0.1", 0))
ends = [socket.create_connection(listener.getsockname()), listener.accept()[0]]
for trip in range(2000):
    ends[trip % 2].send(b"x")
    ends[1 - trip % 2].recv(1)
others = [int(task) for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]
print([end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for end in ends],
      [sorted(os.sched_getaffinity(task)) for task in others])
"#;

#[test]
fn libvmas_variables_tune_sockets_and_the_service_thread() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let host = Host::create();
    let mut python = host.plain("/usr/bin/python3");
    python
        .args(["-c", SHOW_TUNING])
        .env("LD_PRELOAD", library());
    assert!(Process::run(&mut python).stdout.starts_with("[0, 0] "));
    python.envs([("VMA_TCP_NODELAY", "1"), ("VMA_THREAD_MODE", "0")]);
    python.env("VMA_INTERNAL_THREAD_AFFINITY", cpu.to_string());
    assert_eq!(
        Process::run(&mut python).stdout,
        format!("[1, 1] [[{cpu}]]\n")
    );
}

#[test]
fn writes_no_message_to_a_network_socket() {
    let script = r#"LD_PRELOAD=$0 ACCEL_BORROW_AFTER=soon env true 2>/dev/udp/127.0.0.1/9
        awk '/^Udp: [0-9]/ { print $5 }' /proc/net/snmp"#;
    let host = Host::create();
    let sent = Process::run(host.plain("bash").args(["-c", script]).arg(library()));
    assert_eq!(sent.stdout, "0\n");
}
