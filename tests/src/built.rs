//! What the tests run. Each is brought up to date when a test program first asks for it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub const TESTS: &str = env!("CARGO_MANIFEST_DIR");

/// OUT_DIR is TARGET/PROFILE/build/PACKAGE/out.
pub static TARGET: LazyLock<&Path> =
    LazyLock::new(|| Path::new(env!("OUT_DIR")).ancestors().nth(4).unwrap());

pub static RELEASE: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("RING_BUILD") {
    Some(directory) => directory.into(),
    None => {
        build(Command::new(env!("CARGO")).args(["build", "--quiet", "--release", "--locked"]));
        TARGET.join("release")
    }
});

/// The directory of the scenarios' programs.
pub static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| c_program("all").with_file_name(""));

/// The directory of the model NIC's library.
pub static MODEL_NIC: LazyLock<PathBuf> =
    LazyLock::new(|| c_program("model-nic/libibverbs.so.1").with_file_name(""));

pub fn library() -> PathBuf {
    RELEASE.join("libsockaccel.so")
}

pub fn accel() -> PathBuf {
    RELEASE.join("accel")
}

/// Builds a target of the Makefile.
pub fn c_program(name: &str) -> PathBuf {
    build(Command::new(format!("{TESTS}/build.sh")).arg(name));
    TARGET.join("c").join(name)
}

/// Not a `Process`, whose time limit a whole build may exceed.
fn build(command: &mut Command) {
    command.current_dir(format!("{TESTS}/.."));
    let status = command.env("CARGO_TARGET_DIR", *TARGET).status();
    assert!(status.unwrap().success(), "{command:?} failed");
}
