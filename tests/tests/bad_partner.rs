//! A mock that breaks the local ring's protocol hurts only its own connection.

use sockaccel_tests::{Host, Process, is_root, path_with_accel, skip};

fn check(name: &str, style: &str) {
    if name.ends_with("_as_another_user") && !is_root("switching to another user takes root") {
        return;
    }
    let host = Host::create();
    let mut mock = host.plain(concat!(env!("OUT_DIR"), "/partners"));
    let output = Process::run(mock.args([name, style]).env("PATH", path_with_accel()));
    // A panic that the shim survives shows only here.
    assert_eq!(output.stderr, "");
    assert!(output.stdout.ends_with("end\n"), "{}", output.stdout);
    if let Some(reason) = (output.stdout.lines()).find_map(|line| line.strip_prefix("skipped")) {
        skip(reason.trim_start_matches([':', ' ']));
    }
}

macro_rules! scenario {
    ($name:ident: $($style:ident)*) => {
        mod $name {
            $(#[test]
            fn $style() {
                crate::check(stringify!($name), stringify!($style));
            })*
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/partners_tests.rs"));
