//! Files that today's library did not write.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, Mode};
use sockaccel_core::stats::format::{self, header, kind, record};

use crate::fixture::{StatsDir, blank_file, sound_file};

/// Checks that whatever has the name of pid 2 gets one message, and hides no other process.
fn assert_skipped(dir: &StatsDir, message: &str) {
    let _sound = dir.plant(1, &sound_file(1)[..]);
    let printed = dir.run(&["--json"]);
    assert_eq!(printed.pids(), [1]);
    let path = dir.path_for(2);
    let expected = format!("accel: skipped {path:?}: {message}");
    assert!(printed.stderr.starts_with(&expected), "{}", printed.stderr);
    assert_eq!(printed.stderr.lines().count(), 1);
    assert!(path.symlink_metadata().is_ok());
}

#[test]
fn a_bad_header_gets_a_message() {
    let too_long = format::MAX_FILE_BYTES as u64 + 8;
    for (position, value, message) in [
        (header::MAGIC, 7, "not a stats file"),
        (header::VERSION, 1, "it has format version 1"),
        (header::HEADER_BYTES, 8, "damaged: it claims a header"),
        (header::HEADER_BYTES, 1 << 20, "damaged: it claims a length"),
        (header::RECORD_BYTES, 0, "damaged: it claims a record"),
        (header::RECORD_BYTES, 257, "damaged: it claims a record"),
        (header::RECORD_BYTES, !7, "damaged: it claims a record"),
        (header::FILE_BYTES, 0, "damaged: it claims a length"),
        (header::FILE_BYTES, too_long, "damaged: it claims a length"),
        (header::FILE_BYTES, 1 << 20, "damaged: it is cut short"),
    ] {
        let (dir, mut words) = (StatsDir::new(), sound_file(2));
        words[position] = value;
        let _damaged = dir.plant(2, &words[..]);
        assert_skipped(&dir, message);
    }
}

#[test]
fn a_file_cut_short_gets_a_message() {
    for length in [1, 2, header::WORDS - 1, header::WORDS + 1] {
        let dir = StatsDir::new();
        let _damaged = dir.plant(2, &sound_file(2)[..length]);
        assert_skipped(&dir, "damaged: it is cut short");
    }
}

#[test]
fn links_pipes_and_directories_are_not_read_or_removed() {
    let [link, pipe, nested] = [(); 3].map(|()| StatsDir::new());
    symlink(link.path_for(1), link.path_for(2)).unwrap();
    rustix::fs::mkfifoat(CWD, pipe.path_for(2), Mode::RWXU).unwrap();
    fs::create_dir(nested.path_for(2)).unwrap();
    for dir in [link, pipe, nested] {
        assert_skipped(&dir, "not a regular file");
    }
}

#[test]
fn files_with_other_names_and_half_made_files_are_passed_over_in_silence() {
    let dir = StatsDir::new();
    let _starting = [dir.plant(1, &[0u8; 0]), dir.plant(2, &[0u8; 4096])];
    for name in ["notes", "sockaccel-3.stats", "sockaccel-3-x.stats"] {
        fs::write(dir.path.join(name), "mine").unwrap();
    }
    let printed = dir.run(&["--json"]);
    assert_eq!((printed.pids(), &*printed.stderr), (vec![], ""));
    assert_eq!(dir.files().len(), 5);
}

#[test]
fn records_of_an_older_or_a_newer_library_are_read_as_far_as_they_are_known() {
    for record_words in [record::COUNTERS + 1, record::WORDS * 2] {
        let (dir, mut words) = (StatsDir::new(), blank_file(1, 2, record_words));
        let (new_kind, socket) = words[header::WORDS..].split_at_mut(record_words);
        new_kind[record::KIND] = 99;
        socket[record::KIND] = kind::SOCKET;
        socket[record::ROUTE] = u64::MAX;
        socket[record::COUNTERS] = 5;
        let _live = dir.plant(1, &words[..]);

        let process = dir.only_process();
        let [socket] = &process["sockets"].as_array().unwrap()[..] else {
            panic!("{process}");
        };
        for field in ["protocol", "path", "reason_code"] {
            assert_eq!(socket[field], "unknown");
        }
        assert_eq!(socket["ring"]["bytes_sent"], 5);
        assert_eq!(socket["give_backs"], 0);
    }
}

#[test]
fn noise_behind_a_sound_header_is_shown_without_a_crash() {
    let (dir, mut words) = (StatsDir::new(), blank_file(1, 200, record::WORDS));
    let mut random = fastrand::Rng::with_seed(1);
    words[header::COMMAND.start..].fill_with(|| match random.bool() {
        true => random.u64(..8),
        false => random.u64(..),
    });
    let _live = dir.plant(1, &words[..]);
    let process = dir.only_process();
    assert!(process["sockets"][0].is_object() && process["rings"][0].is_object());
    let views = ["summary", "calls", "full", "netstat"].map(|view| format!("--view={view}"));
    let others = [
        "--report",
        "--prometheus --detailed",
        "--zero",
        "--json",
        "-ri0.01 -c1",
    ];
    for options in views.iter().map(String::as_str).chain(others) {
        let text = dir.run(&options.split(' ').collect::<Vec<_>>()).stdout;
        assert!(!text.replace('\n', "").contains(char::is_control));
    }
}

#[test]
fn zeroing_writes_nothing_to_a_foreign_file() {
    let dir = StatsDir::new();
    let _foreign = dir.plant(1, &[7u8; 4096]);
    let output = dir
        .command()
        .args(["--zero", "-l", "debug"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("not a stats file")
    );
    assert_eq!(fs::read(dir.path_for(1)).unwrap(), [7; 4096]);
}
