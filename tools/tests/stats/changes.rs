//! Zeroing, the log level, deltas and repetition.

use std::fs::{self, File, Permissions};
use std::io::BufReader;
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::process::Stdio;

use serde_json::{Deserializer, Value};
use sockaccel_core::stats::format::{WORD_BYTES, header, kind, record};
use zerocopy::IntoBytes;

use crate::fixture::{StatsDir, blank_file};

/// A file whose closed sockets have sent `closed` bytes, with open ones of these serials and bytes.
fn sent(closed: u64, open: &[(u64, u64)]) -> Vec<u64> {
    let mut words = blank_file(1, 2, record::WORDS);
    words[header::CLOSED_SOCKET_COUNTERS.start] = closed;
    let records = words[header::WORDS..].chunks_mut(record::WORDS);
    for (words, &(serial, bytes)) in records.zip(open) {
        words[record::KIND] = kind::SOCKET;
        (words[record::SERIAL], words[record::SOCKET_FD]) = (serial, serial);
        words[record::COUNTERS] = bytes;
    }
    words
}

fn rewrite(dir: &StatsDir, words: &[u64]) {
    let file = File::options().write(true).open(dir.path_for(1)).unwrap();
    file.write_all_at(words.as_bytes(), 0).unwrap();
}

/// What the closed sockets have sent, and then each open one.
fn bytes_sent(process: &Value) -> Vec<u64> {
    let sockets = [&process["closed"]]
        .into_iter()
        .chain(process["sockets"].as_array().unwrap());
    sockets
        .map(|socket| socket["ring"]["bytes_sent"].as_u64().unwrap())
        .collect()
}

/// The words that the process has mapped.
fn own_part(dir: &StatsDir, words: usize) -> Vec<u64> {
    let mut own = vec![0; words];
    let file = File::open(dir.path_for(1)).unwrap();
    file.read_exact_at(own.as_mut_bytes(), 0).unwrap();
    own
}

#[test]
fn zeroing_restarts_the_counts_and_touches_nothing_of_the_process() {
    let (dir, before) = (StatsDir::new(), sent(100, &[(1, 20), (2, 30)]));
    let _live = dir.plant(1, &before[..]);
    assert_eq!(dir.only_process()["zeroed"], false);
    assert_eq!(dir.run(&["--zero"]).stdout, "");
    assert_eq!(own_part(&dir, before.len()), before);
    assert_eq!(bytes_sent(&dir.only_process()), [0, 0, 0]);

    // The first sends 5 more and closes, a third takes its place, and the second sends 7 more.
    rewrite(&dir, &sent(125, &[(3, 9), (2, 37)]));
    assert_eq!(bytes_sent(&dir.only_process()), [5, 7, 9]);
    assert!(dir.run(&[]).stdout.contains("(zeroed)"));
    assert_eq!(
        bytes_sent(&dir.run(&["-z", "--json"]).processes()[0]),
        [0, 0, 0]
    );
}

#[test]
fn the_log_level_is_one_word_and_only_for_the_selected_process() {
    let (dir, mut words) = (StatsDir::new(), sent(1, &[]));
    let _live = [
        dir.plant(1, &words[..]),
        dir.plant(2, &blank_file(2, 0, record::WORDS)[..]),
    ];
    dir.run(&["--pid", "1", "--log-level", "debug"]);
    let processes = dir.run(&["--json"]).processes();
    assert!(processes[0]["log_level"] == "debug" && processes[1]["log_level"].is_null());
    words[header::LOG_LEVEL] = 5;
    assert_eq!(own_part(&dir, words.len()), words);
    let missed = dir
        .command()
        .args(["--pid", "3", "-l", "off"])
        .output()
        .unwrap();
    assert_eq!(missed.status.code(), Some(1));
}

#[test]
fn another_user_can_change_nothing_even_in_a_writable_file() {
    if !rustix::process::geteuid().is_root() {
        return crate::skipping::skip("only root can act as two users");
    }
    let (dir, words) = (StatsDir::new(), sent(1, &[]));
    let _live = dir.plant(1, &words[..]);
    let accel = dir.parent.path().join("accel");
    // Another process writes it: a file that a thread here had open could not be executed.
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.arg(env!("CARGO_BIN_EXE_accel"))
            .arg(&accel)
            .status()
            .unwrap()
            .success()
    );
    for path in [dir.parent.path(), &dir.path, &accel, &dir.path_for(1)] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    let change_as = |user| {
        let mut command = std::process::Command::new(&accel);
        command
            .args(["stats", "-z", "-l", "off"])
            .env("ACCEL_STATS_DIR", &dir.path);
        std::os::unix::process::CommandExt::uid(&mut command, user)
            .output()
            .unwrap()
    };
    chown(dir.path_for(1), Some(1234), None).unwrap();
    let refused = String::from_utf8(change_as(4321).stderr).unwrap();
    assert!(refused.contains("only its owner and root"), "{refused}");
    assert_eq!(
        fs::read(dir.path_for(1)).unwrap().len(),
        words.len() * WORD_BYTES
    );
    assert_eq!(own_part(&dir, words.len()), words);
    assert!(change_as(1234).status.success() && change_as(0).status.success());
}

#[test]
fn deltas_add_up_to_the_change() {
    let dir = StatsDir::new();
    let _live = dir.plant(1, &sent(0, &[(1, 20)])[..]);
    let mut command = dir.command();
    command.args(["--json", "--deltas", "-i", "0.01", "-c", "6000"]);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let readings = Deserializer::from_reader(BufReader::new(child.stdout.take().unwrap()));
    let mut deltas = readings
        .into_iter::<Value>()
        .map(Result::unwrap)
        .map(|reading| {
            assert!(reading["seconds"].as_f64().unwrap() >= 0.01);
            bytes_sent(&reading["processes"][0])[1]
        });
    assert_eq!(deltas.next(), Some(0));
    rewrite(&dir, &sent(0, &[(1, 27)]));
    assert_eq!(deltas.find(|&delta| delta != 0), Some(7));
    assert_eq!(deltas.next(), Some(0));
    drop(deltas);
    assert!(child.wait().unwrap().success());
}

#[test]
fn it_prints_as_often_as_asked() {
    let dir = StatsDir::new();
    let _live = dir.plant(1, &sent(0, &[])[..]);
    let text = dir
        .run(&["--rates", "--interval", "0.01", "--count", "3"])
        .stdout;
    assert_eq!(text.matches("Per second, over the last").count(), 3);
    assert_eq!(text.matches("(pid 1)").count(), 3);
}

#[test]
fn bad_options_get_a_message() {
    for options in [
        "-i0",
        "-inan",
        "-i1e99",
        "-s9-3",
        "-sx",
        "-lloud",
        "--json --prometheus",
        "-z -s3",
    ] {
        let output = StatsDir::new()
            .command()
            .args(options.split(' '))
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2), "{options}");
        assert!(output.stderr.starts_with(b"error: "), "{options}");
    }
}
