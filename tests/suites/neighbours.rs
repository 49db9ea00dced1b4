//! Programs whose other libraries look past our hooks, stand behind them, or watch them.

use sockaccel_tests::{Host, Process, accel, c_program};

/// Says whether the flow left the kernel.
fn play(build: &str, arguments: &[&str], preload: &str) -> bool {
    let host = Host::create();
    let output = Process::run(
        host.plain(accel())
            .arg("run")
            .arg(c_program(&format!("neighbour/ping_pong.{build}")))
            .args(arguments)
            .env("LD_PRELOAD", preload),
    );
    assert_eq!((&*output.stdout, &*output.stderr), ("40000 turns\n", ""));
    host.tcp_counters().segments < 10_000
}

fn library(name: &str) -> String {
    c_program(&format!("neighbour/{name}.so"))
        .display()
        .to_string()
}

#[test]
fn dlsym_on_the_handle_of_libc_finds_the_hook() {
    assert!(play("plain", &["libc.so.6", "read"], ""));
}

#[test]
fn deeply_bound_library_calls_the_hook() {
    assert!(play("plain", &[&library("plugin"), "plugin_read"], ""));
}

#[test]
fn timeouts_do_not_depend_on_an_interposed_clock() {
    assert!(play("plain", &[], &library("frozen_clock")));
}

#[test]
fn linked_wrapper_keeps_flows_on_the_kernel() {
    assert!(!play("wrapped", &[], ""));
}

#[test]
fn address_sanitizer_finds_nothing() {
    play("address", &[], "");
}

#[test]
fn thread_sanitizer_finds_nothing() {
    assert!(!play("thread", &[], ""));
}
