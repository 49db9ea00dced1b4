//! `accel bench`, `accel demo` and bench-programs.sh: what they report, but never how fast.

use std::path::Path;
use std::process::{Command, Output};
use std::sync::Once;

use serde_json::Value;

const ACCEL: &str = env!("CARGO_BIN_EXE_accel");
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/bench-programs.sh");

/// What `accel` is started under. Each has a network namespace already, so that no test can reach
/// the machine's loopback, whatever `accel` does.
type Host = &'static [&'static str];
const AS_ROOT: Host = &["--net", "--map-root-user"];
const UNPRIVILEGED: Host = &["--net", "--map-user=1000", "--map-group=1000"];
const WITHOUT_NAMESPACES: Host = &[
    "--net",
    "--map-root-user",
    "sh",
    "-ec",
    r#"PATH=$PATH:/usr/sbin; ip link set lo up; echo 0 >/proc/sys/user/max_net_namespaces; exec "$@""#,
    "sh",
];

/// `cargo test` does not build a cdylib.
fn build_library() {
    let profile_dir = Path::new(ACCEL).parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--quiet",
        "--package",
        "sockaccel-shim",
        "--target-dir",
    ]);
    cargo.arg(profile_dir.parent().unwrap());
    if profile_dir.ends_with("release") {
        cargo.arg("--release");
    }
    assert!(cargo.status().unwrap().success());
}

fn run(host: Host, command: &[&str], settings: &[(&str, &str)]) -> Output {
    static LIBRARY: Once = Once::new();
    LIBRARY.call_once(build_library);
    let stats_dir = tempfile::tempdir().unwrap();
    Command::new("unshare")
        .args(host)
        .args(command)
        .env("ACCEL_STATS_DIR", stats_dir.path())
        .envs(settings.iter().copied())
        .output()
        .unwrap()
}

fn bench(host: Host, args: &[&str], settings: &[(&str, &str)]) -> Value {
    bench_for("0.02", host, args, settings)
}

fn bench_for(seconds: &str, host: Host, args: &[&str], settings: &[(&str, &str)]) -> Value {
    let command = [ACCEL, "bench", "--json", "--rounds=2", "--seconds", seconds];
    let output = run(host, &[&command, args].concat(), settings);
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn positive(value: &Value) -> f64 {
    let number = value.as_f64().unwrap();
    assert!(number > 0.0 && number < 1e8, "{number}");
    number
}

fn assert_complete(report: &Value) {
    let all = [
        "floor",
        "kernel-blocking",
        "kernel-spinning",
        "sockaccel",
        "unix",
    ];
    let stream = ["floor", "kernel-blocking", "sockaccel", "unix"];
    let two = ["kernel-blocking", "sockaccel"];
    let latency = ["p99", "segments_per_message", "cpu_per_message"];
    let many = [
        "p99",
        "kib_per_connection",
        "other_descriptors",
        "percent_on_kernel",
    ];
    let expected: [(&str, &str, &[&str], &[&str]); 17] = [
        ("round-trip", "us", &all, &latency),
        ("epoll", "us", &all, &latency),
        ("one-way", "M/s", &stream, &["segments_per_message"]),
        ("bulk", "Gb/s", &stream, &["segments_per_message"]),
        ("connect", "us", &two, &latency),
        ("udp", "us", &all[..4], &latency),
        ("epoll-idle", "us", &two, &many),
        ("scale", "k/s", &two, &many),
        ("lone-peer", "k/s", &two, &latency),
        ("one-core", "k/s", &two, &latency),
        ("crowd", "k/s", &two, &latency),
        ("epoll-crowd", "k/s", &two, &latency),
        ("beside-job", "k/s", &two, &latency),
        ("idle", "%", &two, &["segments_per_message"]),
        ("trickle", "%", &two, &["segments_per_message"]),
        ("pipe", "ns", &two, &["nanoseconds_above_raw_call"]),
        ("start-up", "us", &two, &["resident_kib", "threads"]),
    ];
    let workloads = report["workloads"].as_array().unwrap();
    assert_eq!(workloads.len(), expected.len());
    for (workload, (name, unit, column_names, fields)) in workloads.iter().zip(expected) {
        assert_eq!(workload["workload"], name);
        assert_eq!(workload["unit"], unit);
        let columns = workload["columns"].as_object().unwrap();
        assert_eq!(columns.keys().collect::<Vec<_>>(), column_names);
        for figures in columns.values() {
            positive(&figures["median"]);
            positive(&figures["speedup"]);
            assert_eq!(figures["rounds"].as_array().unwrap().len(), 2);
        }
        for field in fields {
            assert!(
                columns["sockaccel"][field].is_number(),
                "{field}: {workload}"
            );
        }
    }
}

#[test]
fn every_workload_has_every_column() {
    let report = bench(AS_ROOT, &["--connections=30"], &[]);
    assert_eq!(report["network"], "namespace");
    assert_complete(&report);
}

#[test]
fn every_cost_is_measured_at_each_of_its_loads() {
    let names = "requests,forking,paced,threads,silent-threads,fork";
    let report = bench_for("0.05", AS_ROOT, &[names], &[]);
    let workloads = report["workloads"].as_array().unwrap();
    let loads: Vec<_> = workloads.iter().map(|it| &it["load"]).collect();
    let expected = [1, 5, 12, 40, 12, 1000, 5000, 10_000, 20_000, 800, 700, 1000];
    assert_eq!(loads, expected);
    for workload in workloads {
        positive(&workload["columns"]["sockaccel"]["median"]);
        positive(&workload["columns"]["kernel-blocking"]["segments_per_message"]);
    }
}

#[test]
fn lasting_flows_leave_the_kernel() {
    // Long enough for the borrow to be a small part of the run on a busy machine. There a
    // stream is given back whenever its reader stalls, so none is among these.
    let args = ["round-trip,epoll,udp,epoll-idle", "--connections=30"];
    let report = bench_for("0.25", UNPRIVILEGED, &args, &[]);
    for index in 0..4 {
        let workload = &report["workloads"][index];
        assert_eq!(workload["accelerated"], true, "{workload}");
    }
}

#[test]
fn the_report_names_the_network_that_could_be_had() {
    for (host, network) in [
        (UNPRIVILEGED, "user-namespace"),
        (WITHOUT_NAMESPACES, "shared"),
    ] {
        assert_eq!(bench(host, &["connect"], &[])["network"], network);
    }
}

#[test]
fn both_ends_can_share_a_cpu() {
    let report = bench(AS_ROOT, &["round-trip", "--one-cpu"], &[]);
    assert_eq!(report["cpus"]["server"], report["cpus"]["client"]);
    positive(&report["workloads"][0]["columns"]["floor"]["median"]);
}

#[test]
fn the_users_settings_reach_the_accelerated_runs() {
    let report = bench(AS_ROOT, &["round-trip"], &[("ACCEL_ENABLE", "0")]);
    let [workload] = report["workloads"].as_array().unwrap().as_slice() else {
        panic!("one workload was asked for: {report}");
    };
    assert_eq!(workload["accelerated"], false);
    assert!(positive(&workload["columns"]["sockaccel"]["segments_per_message"]) >= 1.0);
}

#[test]
fn bad_options_are_refused_by_name() {
    for option in [
        "--rounds=0",
        "--seconds=0",
        "--seconds=nan",
        "--seconds=1e99",
        "--connections=0",
        "sctp",
    ] {
        let output = run(AS_ROOT, &[ACCEL, "bench", option], &[]);
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        let name = option.split('=').next().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(name));
    }
}

#[test]
fn the_script_prints_a_row_for_a_named_program() {
    let options = ["--accel", ACCEL, "--rounds", "1", "--seconds", "1"];
    let command = [&[SCRIPT, "iperf3"], &options[..]].concat();
    let output = run(UNPRIVILEGED, &command, &[("ACCEL_ENABLE", "0")]);
    assert!(output.status.success(), "{output:?}");
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains("With ACCEL_ENABLE='0'"), "{table}");
    let row = table.lines().last().unwrap();
    assert!(row.starts_with("iperf3") && row.contains(" 5x, "), "{row}");
    let figures_and_segments = row.split_whitespace().filter_map(|word| word.parse().ok());
    assert_eq!(
        figures_and_segments
            .filter(|&number: &f64| number > 0.0)
            .count(),
        4,
        "{row}"
    );
}

#[test]
fn the_demo_shows_a_flow_that_left_the_kernel() {
    let output = run(UNPRIVILEGED, &[ACCEL, "demo"], &[]);
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    for part in ["median", "127.0.0.1:", "The flow left the kernel"] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn the_demo_fails_when_the_flow_stays_on_the_kernel() {
    let output = run(UNPRIVILEGED, &[ACCEL, "demo"], &[("ACCEL_ENABLE", "0")]);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("NOT accelerated"));
}
