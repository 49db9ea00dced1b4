//! The echo programs in ../../programs, one for each runtime.

use std::process::Command;

use sockaccel_tests::{Host, Process};

use crate::{PORT, trial};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");
const BUILDS: &str = env!("CARGO_TARGET_TMPDIR");
const ECHOES: u64 = 8000;

/// Compilers run outside the host, with the caller's environment.
fn build(host: &Host, compiler: &str, arguments: &[&str]) {
    Process::run(
        Command::new(compiler)
            .args(arguments)
            .current_dir(host.path("")),
    );
}

/// Copies a source to the host's directory, so that command lines need no path with spaces.
fn copy(host: &Host, source: &str) {
    std::fs::copy(format!("{SOURCES}/{source}"), host.path(source)).unwrap();
}

fn compile_c(host: &Host, name: &str, transport: &str, options: &str) -> String {
    let sources = ["echo.c", transport].map(|source| format!("{SOURCES}/{source}"));
    let mut arguments = vec!["-O1", "-pthread", "-o", name, &sources[0], &sources[1]];
    arguments.extend(options.split_whitespace());
    build(host, "cc", &arguments);
    format!("./{name}")
}

pub fn in_c(host: &Host) -> String {
    compile_c(host, "in_c", "with_libc.c", "")
}

/// Runs a client, and counts the messages in both directions.
pub fn converse(host: &Host, program: &str) -> u64 {
    let report = trial::client(host, &format!("{program} client {PORT}"));
    assert_eq!(report, format!("{ECHOES} echoes\n"));
    2 * ECHOES
}

fn expect_accelerated(prepare: impl FnOnce(&Host) -> String) {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let program = prepare(&host);
    let server = trial::serve(&host, PORT, &format!("{program} server {PORT}"));
    trial::expect_off_the_kernel(&host, converse(&host, &program));
    assert_eq!(server.output().stderr, "");
}

/// The program runs under `accel run`, as the server and as the client of an accelerated peer.
fn expect_correct_on_the_kernel(prepare: impl FnOnce(&Host) -> String) {
    let (_shared, host) = (trial::share_cores(), Host::create());
    let (program, peer) = (prepare(&host), in_c(&host));
    for (server, client) in [(&program, &peer), (&peer, &program)] {
        let before = host.tcp_counters().segments;
        let server = trial::serve(&host, PORT, &format!("{server} server {PORT}"));
        let messages = converse(&host, client);
        let segments = host.tcp_counters().segments - before;
        // Some flows are borrowed for their first rounds.
        assert!(segments >= messages * 3 / 4, "{segments} segments");
        assert_eq!(server.output().stderr, "");
    }
}

#[test]
fn python_asyncio() {
    expect_accelerated(|host| {
        copy(host, "echo.py");
        "/usr/bin/python3 echo.py".into()
    });
}

#[test]
fn node() {
    expect_accelerated(|host| {
        copy(host, "echo.js");
        node_running("echo.js")
    });
}

fn node_running(script: &str) -> String {
    format!(
        "{} {script}",
        std::env::var("NODE").unwrap_or("node".into())
    )
}

#[test]
fn node_cluster() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    copy(&host, "echo_cluster.js");
    let line = format!("{} server {PORT}", node_running("echo_cluster.js"));
    let server = trial::serve(&host, PORT, &line);
    trial::expect_off_the_kernel(&host, converse(&host, &in_c(&host)));
    assert_eq!(server.output().stderr, "");
}

#[test]
fn python_grpc() {
    expect_accelerated(|host| {
        copy(host, "echo_grpc.py");
        "/usr/bin/python3 echo_grpc.py".into()
    });
}

#[test]
fn java_nio() {
    expect_accelerated(|host| {
        build(host, "javac", &["-d", ".", &format!("{SOURCES}/Echo.java")]);
        "java -XX:-UsePerfData Echo".into()
    });
}

fn compile_rust(host: &Host, name: &str) -> String {
    let (manifest, target) = (
        format!("{SOURCES}/{name}/Cargo.toml"),
        format!("{BUILDS}/{name}"),
    );
    let arguments = [
        "build",
        "--locked",
        "--manifest-path",
        &manifest,
        "--target-dir",
        &target,
    ];
    build(host, env!("CARGO"), &arguments);
    std::fs::copy(format!("{target}/debug/echo"), host.path("echo")).unwrap();
    "./echo".into()
}

#[test]
fn rust_tokio() {
    expect_accelerated(|host| compile_rust(host, "tokio"));
}

#[test]
fn rust_smol() {
    expect_correct_on_the_kernel(|host| compile_rust(host, "smol"));
}

#[test]
fn php_sockets() {
    expect_accelerated(|host| {
        copy(host, "echo.php");
        "php echo.php".into()
    });
}

/// With cgo the program loads the shim, and makes its system calls past it.
#[test]
#[ignore = "needs Go, which tests/more-programs.sh installs"]
fn go() {
    expect_correct_on_the_kernel(|host| {
        copy(host, "echo.go");
        build(host, "env", &["CGO_ENABLED=1", "go", "build", "echo.go"]);
        "./echo".into()
    });
}

#[test]
fn statically_linked() {
    expect_correct_on_the_kernel(|host| compile_c(host, "echo", "with_libc.c", "-static"));
}

fn expect_io_uring_on_the_kernel(chosen: &[&str]) {
    let switches = ["WARM_UP", "MIXED", "LATE_SETUP", "LIBC_SETUP", "LIBC_ENTER"];
    let definitions =
        switches.map(|name| format!("-D{name}={} ", u8::from(chosen.contains(&name))));
    let is_static = chosen.contains(&"STATIC");
    let options = definitions.concat()
        + if is_static {
            "-l:liburing.a"
        } else {
            "-luring"
        };
    expect_correct_on_the_kernel(|host| compile_c(host, "echo", "with_io_uring.c", &options));
}

#[test]
fn liburing_alone() {
    expect_io_uring_on_the_kernel(&[]);
}

#[test]
fn liburing_mixed_with_libc() {
    expect_io_uring_on_the_kernel(&["WARM_UP", "MIXED"]);
}

#[test]
fn liburing_set_up_on_a_borrowed_flow() {
    expect_io_uring_on_the_kernel(&["WARM_UP", "LATE_SETUP"]);
}

/// Nothing of it is hooked, so only its mappings give it away.
#[test]
fn static_liburing_mixed_with_libc() {
    expect_io_uring_on_the_kernel(&["WARM_UP", "MIXED", "STATIC"]);
}

#[test]
fn io_uring_through_libc_on_a_borrowed_flow() {
    expect_io_uring_on_the_kernel(&["WARM_UP", "MIXED", "LIBC_SETUP", "LIBC_ENTER"]);
}

#[test]
fn io_uring_set_up_through_libc_and_entered_past_it() {
    expect_io_uring_on_the_kernel(&["WARM_UP", "LIBC_SETUP"]);
}

#[test]
fn epoll_batched_through_io_uring() {
    expect_accelerated(|host| compile_c(host, "echo", "with_batched_epoll.c", "-luring"));
}
