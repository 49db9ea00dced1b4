//! A mock that breaks the local ring's protocol hurts only its own connection.

use sockaccel_tests::{Host, Process, SYSTEM_PATH, accel, is_root};

fn check(name: &str, style: &str) {
    if name.ends_with("_as_another_user") && !is_root("switching to another user takes root") {
        return;
    }
    let host = Host::create();
    let path = format!("{}:{SYSTEM_PATH}", accel().parent().unwrap().display());
    let mut mock = host.plain(concat!(env!("OUT_DIR"), "/partners"));
    let output = Process::run(mock.args([name, style]).env("PATH", path));
    // A panic that the shim survives shows only here.
    assert_eq!(output.stderr, "");
    assert!(output.stdout.ends_with("end\n"), "{}", output.stdout);
    if let Some(skip) = (output.stdout.lines()).find(|line| line.starts_with("skipped")) {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "{skip}");
        eprintln!("{skip}");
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
