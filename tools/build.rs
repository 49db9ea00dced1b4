//! Builds the library for `accel` to carry, since `cargo install` keeps nothing but executables.
//!
//! A checkout has it beside `accel`, and turns this off in .cargo/config.toml.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const SWITCH: &str = "SOCKACCEL_EMBED_LIBRARY";

fn main() {
    println!("cargo::rerun-if-env-changed={SWITCH}");
    let variable = |name| env::var(name).expect("cargo sets it");
    let out = PathBuf::from(variable("OUT_DIR"));
    let embedded = out.join("embedded.so");
    if env::var(SWITCH).is_ok_and(|value| value == "0") {
        return fs::write(embedded, []).expect("a writable OUT_DIR");
    }
    for input in ["core", "shim", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--release",
            "--locked",
            "--package",
            "sockaccel-shim",
        ])
        .args(["--target", &target, "--target-dir"])
        .arg(&out)
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .status();
    assert!(
        status.expect("cargo").success(),
        "the library did not build"
    );
    fs::copy(out.join(target).join("release/libsockaccel.so"), embedded).expect("the library");
}
