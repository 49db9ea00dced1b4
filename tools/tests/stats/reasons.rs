//! Which reason a socket shows, and which its bytes count under.

use std::fs::File;
use std::os::unix::fs::FileExt;

use sockaccel_core::proto::Protocol;
use sockaccel_core::stats::SocketCounter::{KernelBytesReceived, KernelReceives, RingBytesSent};
use sockaccel_core::stats::directory::FileId;
use sockaccel_core::stats::format::{WORD_BYTES, header};
use sockaccel_core::stats::{Path, Reason, SocketStats};
use zerocopy::IntoBytes;

use crate::fixture::{Script, StatsDir, sound_file};

fn receive_through_kernel(socket: &SocketStats, calls: u64) {
    socket.add(KernelReceives, calls);
    socket.add(KernelBytesReceived, calls * 100);
}

/// It has had 1 MB through the kernel before its borrow.
fn borrowed(fd: i32, ring_bytes: u64, kernel_calls: u64) -> SocketStats {
    let socket = SocketStats::open(fd, Protocol::Tcp, Reason::PeerNotAccelerated);
    receive_through_kernel(&socket, 10_000);
    socket.set_on_ring(Path::Local);
    socket.add(RingBytesSent, ring_bytes);
    receive_through_kernel(&socket, kernel_calls);
    socket
}

fn metric(dir: &StatsDir, name: &str, ending: &str) -> u64 {
    let (text, start) = (
        dir.run(&["--prometheus"]).stdout,
        format!("sockaccel_{name}{{"),
    );
    let mut samples = text.lines().filter_map(|line| line.rsplit_once("} "));
    let sample = samples.find(|(series, _)| series.starts_with(&start) && series.ends_with(ending));
    sample.expect(&text).1.parse().unwrap()
}

#[test]
fn the_path_that_is_shown_is_that_of_most_recent_bytes() {
    let script = Script::new(|| {
        let ended = borrowed(9, 10, 100);
        ended.set_on_kernel(Reason::PeerGaveBack);
        drop([ended, borrowed(9, 10, 100)]);
        let open = [
            (3, 0, 2),
            (4, 10_000, 100),
            (5, 10, 100),
            (6, 10 << 20, 0),
            (7, 10, 100_000),
        ]
        .map(|(fd, ring, kernel)| borrowed(fd, ring, kernel));
        for _ in 0..10 {
            receive_through_kernel(&open[3], 100);
            open[4].add(RingBytesSent, 10_000);
            open.iter().for_each(SocketStats::age);
        }
        open
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    let process = dir.only_process();
    let paths = [0, 1, 2, 3, 4].map(|index| process["sockets"][index]["path"].clone());
    assert_eq!(paths, ["local", "local", "kernel", "kernel", "local"]);
    assert_eq!(process["sockets"][2]["reason_code"], "partly_borrowed");
    let report = dir.run(&["--report"]).stdout;
    assert!(
        report.contains("Mostly on the kernel\n  4 sockets:"),
        "{report}"
    );
}

#[test]
fn bytes_stay_under_the_reason_that_they_moved_under() {
    let script = Script::new(|| {
        let [closed, open] = [3, 4].map(|fd| borrowed(fd, 5000, 1));
        open.set_on_kernel(Reason::SlowReader);
        receive_through_kernel(&open, 7);
        drop(closed);
        open
    });
    let dir = StatsDir::new();
    let _publisher = script.start(&dir);
    dir.run(&["--zero"]);
    for (name, reason, value) in [
        ("kernel_bytes_total", "peer_not_accelerated", 2_000_000),
        ("kernel_bytes_total", "partly_borrowed", 200),
        ("kernel_bytes_total", "slow_reader", 700),
        ("closed_sockets_total", "none", 1),
        ("open_sockets", "slow_reader", 1),
    ] {
        assert_eq!(
            metric(&dir, &format!("reason_{name}"), &format!("\"{reason}\"")),
            value
        );
    }
}

#[test]
fn a_reading_that_misses_counts_repeats_the_last() {
    let dir = StatsDir::new();
    let _live = dir.plant(1, &sound_file(1)[..]);
    let file = File::options().write(true).open(dir.path_for(1)).unwrap();
    let offset = (header::CLOSED_SOCKET_COUNTERS.start * WORD_BYTES) as u64;
    for (read, printed) in [(50u64, 50), (20, 50), (60, 60)] {
        file.write_all_at(read.as_bytes(), offset).unwrap();
        assert_eq!(
            metric(&dir, "process_sockets_ring_bytes_sent_total", ""),
            printed
        );
    }
}

#[test]
fn a_damaged_worker_or_totals_file_is_cleared_away() {
    let totals_id = FileId { pid: 7, nonce: 7 };
    let mut random = fastrand::Rng::with_seed(2);
    let mut worker = sound_file(8);
    worker[header::FILE_BYTES..].fill_with(|| {
        if random.bool() {
            random.u64(..3)
        } else {
            u64::MAX
        }
    });
    worker[header::TOTALS].fill(7);
    for totals in [vec![], vec![7; 2000], sound_file(7)] {
        let dir = StatsDir::new();
        dir.plant(8, &worker[..]).unlock().unwrap();
        let path = dir.path.join(totals_id.totals_name());
        std::fs::write(&path, totals.as_bytes()).unwrap();
        let live = File::open(&path).unwrap();
        live.lock().unwrap();
        dir.run(&["--prometheus"]);
        dir.run(&["--prometheus"]);
        assert_eq!(dir.files(), [path]);
    }
}
