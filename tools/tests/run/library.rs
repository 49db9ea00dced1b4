//! What ends up in LD_PRELOAD.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::geteuid;

use super::{Install, LIBRARY, refusal, set_mode, stdout};

const PRINT_MAPPED: [&str; 4] = ["grep", "-om1", "/.*/libsockaccel.so", "/proc/self/maps"];

fn can_unshare() -> bool {
    let mut probe = Command::new("unshare");
    probe.args(["--map-root-user", "--mount", "true"]);
    let works = probe.output().is_ok_and(|output| output.status.success());
    if !works {
        crate::skipping::skip("this test needs unshare and user namespaces");
    }
    works
}

/// `accel run` as an ordinary user who owns the installation.
fn run_as_user(install: &Install, program: &[&str]) -> Command {
    let mut command = install.command("unshare");
    command.args(["--map-user=1000", "--map-group=1000"]);
    command.arg(install.bin.join("accel"));
    command.arg("run").args(program);
    command
}

/// `accel run` as root, with a /var/cache of its own, mounted with `options`.
fn run_as_root(install: &Install, options: &str, program: &[&str]) -> Command {
    let script = r#"mount -t tmpfs -o "$0" cache /var/cache && umask 77 && exec "$@""#;
    let mut command = install.command("unshare");
    command.args((!geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--mount", "sh", "-c", script, options]);
    command.arg(install.bin.join("accel"));
    command.arg("run").args(program);
    command
}

#[test]
fn the_library_is_found_beside_the_real_executable() {
    let install = Install::new();
    std::os::unix::fs::symlink("bin/accel", install.path("link")).unwrap();
    let mut run = install.command(install.path("link"));
    let mapped = stdout(run.arg("run").args(PRINT_MAPPED));
    assert_eq!(Path::new(&mapped), install.bin.join(LIBRARY));
}

#[test]
fn a_missing_library_stops_the_start() {
    let install = Install::new();
    fs::remove_file(install.bin.join(LIBRARY)).unwrap();
    assert!(refusal(&mut install.run(&["echo"]), 1).contains("libsockaccel.so\" is missing"));
}

#[test]
fn other_preloads_stay_and_ours_is_there_once() {
    let (install, older) = (Install::new(), Install::new());
    let [ours, older] = [&install, &older].map(|i| i.bin.join(LIBRARY).display().to_string());
    for (before, kept) in [
        (String::new(), ""),
        ("libm.so.6 libc.so.6".into(), "libm.so.6:libc.so.6:"),
        (format!("{older}:libm.so.6:{ours}"), "libm.so.6:"),
    ] {
        let mut run = install.run(&["printenv", "LD_PRELOAD"]);
        let after = stdout(run.env("LD_PRELOAD", before));
        assert_eq!(after, format!("{kept}{ours}"));
    }
}

#[test]
fn a_path_that_ld_preload_cannot_carry_is_copied() {
    if !can_unshare() {
        return;
    }
    for name in ["my build", "a:b", "$LIB"] {
        let install = Install::with_bin(name);
        let mapped = PathBuf::from(stdout(&mut run_as_user(&install, &PRINT_MAPPED)));
        assert!(mapped.starts_with(install.path(".cache/sockaccel")));

        let mut homeless = run_as_user(&install, &["echo"]);
        assert!(refusal(homeless.env("HOME", "/absent"), 1).contains("home directory"));
    }
}

#[test]
fn the_copy_is_renewed_only_when_the_library_changes() {
    if !can_unshare() {
        return;
    }
    let install = Install::with_bin("my build");
    let inode = || {
        let copy = stdout(&mut run_as_user(&install, &PRINT_MAPPED));
        fs::metadata(copy).unwrap().ino()
    };
    let first = inode();
    assert_eq!(inode(), first);
    stdout(&mut install.shell("echo | tee -a my*/*.so"));
    assert_ne!(inode(), first);
}

#[test]
fn roots_private_library_is_copied_for_programs_that_switch_user() {
    if !can_unshare() {
        return;
    }
    let install = Install::new();
    set_mode(&install.bin, 0o700);
    let modes = r#"stat -c %a /var/cache/sockaccel "${LD_PRELOAD%/*}" "$LD_PRELOAD""#;
    let modes = stdout(&mut run_as_root(&install, "exec", &["sh", "-c", modes]));
    assert_eq!(modes, "755\n755\n755");

    // A user namespace has no second user to become.
    let switch = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
    ];
    let switch = if geteuid().is_root() {
        &switch[..]
    } else {
        &[]
    };
    let mapped = stdout(run_as_root(&install, "exec", switch).args(PRINT_MAPPED));
    assert!(mapped.starts_with("/var/cache/sockaccel/"), "{mapped}");
}

#[test]
fn root_keeps_its_private_library_if_no_copy_can_be_used() {
    if !can_unshare() {
        return;
    }
    let install = Install::new();
    set_mode(&install.bin, 0o700);
    for options in ["ro", "noexec"] {
        let mapped = stdout(&mut run_as_root(&install, options, &PRINT_MAPPED));
        assert_eq!(Path::new(&mapped), install.bin.join(LIBRARY));
    }
}

#[test]
fn no_copy_is_made_where_another_user_could_replace_it() {
    if !can_unshare() {
        return;
    }
    let install = Install::with_bin("my build");
    let copy = PathBuf::from(stdout(&mut run_as_user(&install, &PRINT_MAPPED)));
    for directory in copy.ancestors().skip(1).take(4) {
        set_mode(directory, 0o775);
        let message = refusal(&mut run_as_user(&install, &["echo"]), 1);
        assert!(message.contains(&format!("another user could change {directory:?}")));
        set_mode(directory, 0o755);
    }
    fs::write(&copy, "planted").unwrap();
    stdout(&mut run_as_user(&install, &PRINT_MAPPED));
    assert_eq!(
        fs::read(copy).unwrap(),
        fs::read(install.bin.join(LIBRARY)).unwrap()
    );
}
