//! The guardian's door, as the library keeps it. tools/tests has the guardian's own tests.

use sockaccel_tests::{Host, Process};

/// Runs Perl's `statements`, in which `$door` is the door's number, and then forks and execs. Says
/// whether the door is still there.
fn door_survives(statements: &str) -> bool {
    let script = format!(
        r#"use POSIX;
        ($door, $inode) = split /:/, $ENV{{SOCKACCEL_GUARDIAN}} or die;
        {statements};
        if (fork) {{ wait; exit }}
        exec "perl", "-e", "print 0 + (readlink('/proc/self/fd/$door') eq 'socket:[$inode]')""#
    );
    let host = Host::create();
    let mut perl = host.accelerated("perl");
    let output = Process::run(perl.args(["-e", &script]).env("ACCEL_XDP", "absent"));
    output.stdout.parse::<u8>().unwrap() == 1
}

#[test]
fn the_door_survives_closing_fork_and_exec() {
    const CLOSE_RANGE_CLOEXEC: u32 = 4;
    let close_range = |flags| format!("syscall(436, 3, 0x7fffffff, {flags}) == 0 or die");
    assert!(door_survives("POSIX::close($door) and die"));
    assert!(door_survives(&close_range(0)));
    assert!(door_survives(&close_range(CLOSE_RANGE_CLOEXEC)));
}

#[test]
fn the_program_can_have_the_doors_number() {
    assert!(!door_survives(
        "dup2(1, $door) == $door and POSIX::close($door) or die"
    ));
}

#[test]
fn a_descriptor_that_is_not_the_door_is_left_to_the_program() {
    let close =
        r#"($door) = split /:/, $ENV{SOCKACCEL_GUARDIAN}; print POSIX::close($door) ? 1 : 0"#;
    let script = r#"SOCKACCEL_GUARDIAN=${SOCKACCEL_GUARDIAN}0 exec perl -MPOSIX -e "$0""#;
    let host = Host::create();
    let mut shell = host.accelerated("sh");
    let output = Process::run(shell.args(["-c", script, close]).env("ACCEL_XDP", "absent"));
    assert_eq!(output.stdout, "1");
}
