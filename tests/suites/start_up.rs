//! Scenarios beside another preloaded library, which comes before the shim or after it.

use pretty_assertions::assert_str_eq;
use sockaccel_tests::{Host, Process, c_program, library};

fn compare_beside(other: &str) {
    let shim = library().display().to_string();
    for name in [
        "hooks_run_before_every_constructor",
        "fork_while_another_thread_is_busy",
        "read_restarts_around_a_handler_that_writes",
        "handler_writes_during_busy_traffic",
        "cancel_in_read",
        "edge",
    ] {
        let run = |preload: &str| {
            let host = Host::create();
            let output = Process::run(
                host.plain(c_program("tcp"))
                    .arg(name)
                    .env("LD_PRELOAD", preload),
            );
            // The loader only warns of a library that it cannot find.
            assert_eq!(output.stderr, "", "{name} under {preload}");
            output.stdout
        };
        let linux = run(other);
        for preload in [format!("{shim} {other}"), format!("{other} {shim}")] {
            assert_str_eq!(linux, run(&preload), "{name}: Linux < > {preload}");
        }
    }
}

#[test]
fn under_jemalloc() {
    compare_beside("libjemalloc.so.2");
}

#[test]
fn beside_a_library_that_wraps_the_same_calls() {
    compare_beside(c_program("neighbour/library.so").to_str().unwrap());
}

#[test]
fn a_socket_from_an_earlier_constructor_is_counted_in_the_chosen_directory() {
    let host = Host::create();
    // The loader runs the last one's constructor first.
    let preload = format!(
        "{} {}",
        library().display(),
        c_program("neighbour/early_socket.so").display()
    );
    let listing = Process::run(host.plain("ls").arg("stats").env("LD_PRELOAD", preload)).stdout;
    assert!(listing.ends_with(".stats\n"), "{listing:?}");
}

#[test]
fn settings_hold_for_a_hook_that_runs_before_libc_has_started() {
    let host = Host::create();
    let output = Process::run(
        host.plain(c_program("tcp"))
            .arg("hooks_run_before_every_constructor")
            .env("LD_PRELOAD", library())
            .env("ACCEL_LOG", "debug"),
    );
    assert!(output.stderr.contains("borrowed"), "{}", output.stderr);
}

#[test]
fn a_log_that_cannot_be_written_does_not_kill_the_program() {
    let host = Host::create();
    // Standard error is a pipe whose reader has gone, and then a file that may not grow.
    let script = "mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; run() { VMA_RX_POLL=never LD_PRELOAD=$0 /bin/echo $1; }
        run one 2>&4; (ulimit -f 0; run two 2>file) | cat; run three 2>file; grep -c -m1 sockaccel file";
    let output = Process::run(host.plain("bash").args(["-c", script]).arg(library()));
    assert_eq!(output.stdout, "one\ntwo\nthree\n1\n");
}
