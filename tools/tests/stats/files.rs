//! The life of a stats file.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, setrlimit, umask};
use sockaccel_core::proto::Protocol;
use sockaccel_core::stats::{self, Reason, SocketCounter, SocketStats};

use crate::fixture::{Script, StatsDir};

fn socket(fd: i32) -> SocketStats {
    SocketStats::open(fd, Protocol::Tcp, Reason::NotConnected)
}

fn limit_file_size(bytes: u64) {
    let (current, maximum) = (Some(bytes), Some(bytes));
    setrlimit(Resource::Fsize, Rlimit { current, maximum }).unwrap();
}

fn assert_private_under_umask(mask: Mode) {
    let script = Script::new(|| {
        umask(mask);
        stats::publish();
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let mode = |path| fs::metadata(path).unwrap().mode() & 0o7777;
    assert_eq!(mode(dir.path.clone()), 0o700);
    assert_eq!(mode(dir.files().remove(0)), 0o600);
}

#[test]
fn an_open_umask_does_not_open_the_file_to_others() {
    assert_private_under_umask(Mode::empty());
}

#[test]
fn a_closed_umask_does_not_shut_the_user_out() {
    assert_private_under_umask(Mode::RWXU | Mode::RWXG | Mode::RWXO);
}

#[test]
fn a_file_starts_with_its_magic_and_version() {
    let (script, dir) = (Script::new(stats::publish), StatsDir::new());
    let _publisher = script.start(&dir);
    let bytes = fs::read(&dir.files()[0]).unwrap();
    assert_eq!(bytes[..16], [*b"sockaccl", 2u64.to_ne_bytes()].concat());
}

#[test]
fn a_process_that_exits_removes_its_file() {
    let (script, dir) = (Script::new(|| socket(3)), StatsDir::new());
    let publisher = script.start(&dir);
    assert_eq!(dir.files().len(), 1);
    publisher.exit();
    assert_eq!(dir.files().len(), 0);
}

#[test]
fn accel_stats_removes_the_file_of_a_killed_process() {
    let (script, dir) = (Script::new(|| socket(3)), StatsDir::new());
    let (killed, live) = (script.start(&dir), script.start(&dir));
    drop(killed);
    assert_eq!(dir.files().len(), 2);
    assert_eq!(dir.only_process()["pid"], live.pid());
    assert_eq!(dir.files().len(), 1);
}

#[test]
fn a_new_process_removes_the_files_of_killed_ones() {
    let (script, dir) = (Script::new(|| socket(3)), StatsDir::new());
    let live = script.start(&dir);
    drop([(); 3].map(|()| script.start(&dir)));
    assert_eq!(dir.files().len(), 4);
    let new = script.start(&dir);
    assert_eq!(dir.files().len(), 2);
    let pids = dir.run(&["--json"]).pids();
    assert!(pids.contains(&live.pid()) && pids.contains(&new.pid()));
}

#[test]
fn the_file_grows_to_list_every_socket() {
    const SOCKETS: i32 = 3000;
    let script = Script::new(|| {
        let sockets: Vec<_> = (0..SOCKETS).map(socket).collect();
        // Counted after the growth, which must not have moved the early records.
        for (socket, fd) in sockets.iter().zip(0..) {
            socket.add(SocketCounter::Borrows, fd);
        }
        sockets
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let process = dir.only_process();
    let sockets = process["sockets"].as_array().unwrap();
    assert_eq!(sockets.len(), SOCKETS as usize);
    for (socket, fd) in sockets.iter().zip(0..) {
        assert!(socket["fd"] == fd && socket["borrows"] == fd, "{socket}");
    }
}

#[test]
fn closed_sockets_leave_totals_and_take_no_room() {
    let script = Script::new(|| {
        (0..10_000).for_each(|_| socket(3).add(SocketCounter::KernelSends, 2));
        socket(4)
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let process = dir.only_process();
    assert_eq!(process["closed"]["sockets"], 10_000);
    assert_eq!(process["closed"]["kernel"]["sends"], 20_000);
    assert_eq!(process["sockets"][0]["kernel"]["sends"], 0);
    assert_eq!(fs::metadata(&dir.files()[0]).unwrap().len(), 16 << 10);
}

#[test]
fn sockets_past_a_limit_on_file_size_are_counted_as_unlisted() {
    let script = Script::new(|| {
        limit_file_size(64 << 10);
        let mut sockets: Vec<_> = (0..1000).map(socket).collect();
        sockets.truncate(900);
        sockets
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let process = dir.only_process();
    let unlisted = 900 - process["sockets"].as_array().unwrap().len();
    assert!(unlisted > 0);
    assert_eq!(process["unlisted"], unlisted);
    assert_eq!(process["closed"]["sockets"], 100);
    let note = format!("{unlisted} more sockets");
    assert!(dir.run(&[]).stdout.contains(&note));
}

#[test]
fn a_process_that_cannot_make_its_file_runs_on_and_leaves_none() {
    let script = Script::new(|| {
        limit_file_size(0);
        socket(3).add(SocketCounter::KernelSends, 1);
        assert!(!stats::is_published());
    });
    let dir = StatsDir::new();
    let publisher = script.start(&dir);
    assert_eq!(dir.files().len(), 0);
    publisher.exit();
}

#[test]
fn counters_have_64_bits() {
    let script = Script::new(|| {
        [3, 4].map(|fd| {
            let closed = socket(fd);
            closed.add(SocketCounter::RingSends, u32::MAX.into());
            let open = socket(fd);
            open.add(SocketCounter::RingBytesSent, u32::MAX.into());
            open.add(SocketCounter::RingBytesSent, 2);
            open.add(SocketCounter::KernelBytesSent, u64::MAX);
            open
        })
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let process = dir.only_process();
    assert_eq!(process["closed"]["ring"]["sends"], (1u64 << 33) - 2);
    assert_eq!(
        process["sockets"][0]["ring"]["bytes_sent"],
        (1u64 << 32) + 1
    );
    assert_eq!(process["sockets"][0]["kernel"]["bytes_sent"], u64::MAX);
    assert!(dir.run(&[]).stdout.contains("18.4 EB"));
}
