//! run_with_accel.sh, in a checkout whose cargo only copies a finished build.

use std::fs;
use std::process::Command;

use super::{Install, assert_transparent, outcome, refusal, stdout};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../run_with_accel.sh");

/// Like cargo, it talks, and leaves alone the outputs that exist.
const CARGO: &str = r#"#!/bin/sh
echo "$*" >> "$HOME/builds"
echo compiling
cat > /dev/null
[ -f Cargo.toml ] && [ ! -e "$HOME/broken" ] || exit 101
[ -e "$5/release/accel" ] || cp "$HOME"/bin/* "$5/release"
"#;

/// The commands are on the PATH, in `path`, as `cargo` and as a link to the script.
const MAKE_CHECKOUT: &str = r#"
    umask 22 && mkdir -p path repo/core repo/shim repo/tools &&
    printf %s "$1" > path/cargo && chmod +x path/cargo &&
    cp "$2" repo && ln -s ../repo/run_with_accel.sh path/launch &&
    touch -d 2001-01-01 repo/Cargo.toml repo/Cargo.lock repo/core/lib.rs repo/*"#;

struct Checkout(Install);

impl Checkout {
    fn new() -> Self {
        let install = Install::new();
        stdout(install.shell(MAKE_CHECKOUT).args([CARGO, SCRIPT]));
        Self(install)
    }

    fn built() -> Self {
        let checkout = Self::new();
        assert_eq!(outcome(&mut checkout.launch(&["true"])).0, 0);
        checkout
    }

    fn launch(&self, arguments: &[&str]) -> Command {
        let mut command = self.0.command(self.0.path("path/launch"));
        let path = format!("{}:/usr/bin:/bin", self.0.path("path").display());
        command.env("PATH", path).args(arguments);
        command
    }

    fn shell(&self, script: &str) {
        stdout(&mut self.0.shell(script));
    }

    /// Changes the sources, after dating everything back so that no clock tick has to pass.
    fn edit(&self, script: &str) {
        self.shell("find repo -exec touch -d 2001-01-01 {} +");
        self.shell(script);
    }

    fn builds(&self) -> usize {
        fs::read_to_string(self.0.path("builds")).map_or(0, |log| log.lines().count())
    }

    /// Leaves the script only the other commands that it needs.
    fn launch_without_cargo(&self, arguments: &[&str]) -> Command {
        self.shell(
            "rm path/cargo; for c in bash find readlink; do ln -s $(command -v $c) path; done",
        );
        let mut command = self.launch(arguments);
        command.env("PATH", self.0.path("path"));
        command
    }
}

#[test]
fn usage_needs_no_build() {
    let checkout = Checkout::new();
    let (status, printed, usage) = outcome(&mut checkout.launch(&[]));
    assert_eq!((status, &*printed), (2, ""));
    assert!(usage.starts_with("Usage: "));
    assert_eq!(stdout(&mut checkout.launch(&["--help"])), usage.trim_end());
    assert_eq!(checkout.builds(), 0);
}

#[test]
fn the_first_start_builds_and_leaves_input_and_output_to_the_program() {
    let checkout = Checkout::new();
    fs::write(checkout.0.path("input"), "text").unwrap();
    let input = fs::File::open(checkout.0.path("input")).unwrap();
    let first = outcome(checkout.launch(&["cat"]).stdin(input));
    assert_eq!(first, (0, "text".into(), "compiling\n".into()));
    assert_eq!(stdout(&mut checkout.launch(&["cat", "input"])), "text");
    assert_eq!(checkout.builds(), 1);
}

#[test]
fn each_change_builds_once() {
    let checkout = Checkout::built();
    for (change, builds) in [
        ("touch repo/README.md", 1),
        ("touch repo/core/lib.rs", 2),
        ("rm repo/core/lib.rs", 3),
        ("touch repo/Cargo.lock", 4),
        ("rm repo/target/release/accel", 5),
    ] {
        checkout.edit(change);
        assert_eq!(outcome(&mut checkout.launch(&["true"])).0, 0);
        stdout(&mut checkout.launch(&["true"]));
        assert_eq!(checkout.builds(), builds, "{change}");
    }
}

#[test]
fn a_build_made_by_hand_is_used() {
    let checkout = Checkout::new();
    checkout.shell("umask 22; mkdir repo/target; cp -r bin repo/target/release");
    stdout(&mut checkout.launch(&["true"]));
    assert_eq!(checkout.builds(), 0);
}

#[test]
fn a_failed_build_starts_nothing_and_is_tried_again() {
    let checkout = Checkout::built();
    checkout.edit("touch broken repo/core/lib.rs");
    for builds in [2, 3] {
        let (status, printed, stderr) = outcome(&mut checkout.launch(&["echo"]));
        assert_eq!((status, &*printed, checkout.builds()), (1, "", builds));
        assert!(stderr.ends_with("the build failed\n"));
    }
}

#[test]
fn without_cargo_an_old_build_is_used_with_a_warning() {
    let message = refusal(&mut Checkout::new().launch_without_cargo(&["echo"]), 1);
    assert!(message.ends_with("cargo was not found"));

    let checkout = Checkout::built();
    checkout.edit("touch repo/core/lib.rs");
    let (status, printed, stderr) = outcome(&mut checkout.launch_without_cargo(&["/bin/echo"]));
    assert_eq!((status, &*printed), (0, "\n"));
    assert!(stderr.ends_with("using the last build\n"));
}

#[test]
fn a_relative_target_directory_is_the_callers() {
    let checkout = Checkout::new();
    let mut launch = checkout.launch(&["true"]);
    assert_eq!(outcome(launch.env("CARGO_TARGET_DIR", "out")).0, 0);
    assert!(checkout.0.path("out/release/accel").exists());
}

#[test]
fn the_program_starts_as_if_directly() {
    let checkout = Checkout::built();
    assert_transparent(&checkout.0, |program| checkout.launch(program));
    let mut launch = checkout.launch(&["--local", "0", "printenv", "ACCEL_LOCAL", "root", "a.b"]);
    assert_eq!(
        stdout(launch.envs([("root", "1"), ("a.b", "2")])),
        "0\n1\n2"
    );
}

#[test]
fn demo_becomes_accel_demo() {
    let checkout = Checkout::built();
    checkout.shell("ln -sf /bin/echo repo/target/release/accel");
    assert_eq!(stdout(&mut checkout.launch(&["--demo", "x"])), "demo x");
}
