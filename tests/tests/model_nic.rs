//! The model NIC's own test: C cases that drive it through the real header.

use std::env;
use std::fs;
use std::process::Command;

use sockaccel_tests::{Host, Process, can_use_nic_rings};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/model-nic");

#[test]
fn moves_frames_and_catches_misuse() {
    if !can_use_nic_rings() {
        return;
    }
    let host = Host::create();
    Process::run(Command::new(format!("{MODEL}/build.sh")).arg(host.path("model")));
    let sources = fs::read_dir(format!("{MODEL}/self-test"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"));
    Process::run(
        host.plain("cc")
            .args(["-g", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-pthread"])
            .args(env::var_os("CI").map(|_| "-Werror"))
            .args(sources)
            .args(["model/libibverbs.so.1", "-o", "self-test"]),
    );

    // It fails unless it ran cases and all of them passed.
    Process::run(
        host.plain(host.path("self-test"))
            .env("LD_LIBRARY_PATH", host.path("model")),
    );
}
