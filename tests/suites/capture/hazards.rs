//! A capture harms no process, and shows nothing to another user.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::process::Signal;
use sockaccel_tests::is_root;

use crate::contents::follow;
use crate::stage::{Stage, await_output, interrupt, signal};

fn borrowed() -> Stage {
    let stage = Stage::local();
    stage.order("open tcp 127.0.0.1 7001, borrow");
    stage.take_streams(100);
    stage
}

fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in\n{text}");
}

fn has_buffer(stage: &Stage) -> bool {
    let file = fs::metadata(stage.stats_file().unwrap()).unwrap();
    file.blocks() * 512 >= 1 << 20
}

fn await_no_buffer(stage: &Stage) {
    (stage.client).await_state("free its buffer", || (!has_buffer(stage)).then_some(()));
}

#[test]
fn a_stopped_tool_causes_counted_drops_and_gaps() {
    let stage = borrowed();
    let capture = stage.capture("--pid $1 --buffer 1 --write file", 1);
    signal(&capture, Signal::STOP);
    stage.order("talk 1000 1000");
    signal(&capture, Signal::CONT);
    let has_drained = || fs::metadata(stage.host.path("file")).unwrap().len() > 900_000;
    capture.await_state("go on", || has_drained().then_some(()));
    stage.order("talk 5 1000");
    let said = interrupt(capture);

    let drops = stage.tshark("-r file -Y frame.drop_count>0 -T fields -e frame.drop_count");
    let dropped: u32 = drops
        .lines()
        .map(|count| count.parse::<u32>().unwrap())
        .sum();
    assert!(dropped > 500, "{said}");
    assert_says(&said, &format!(" {dropped} dropped\na larger --buffer"));
    for (followed, whole) in follow(&stage, "file", 1)[0]
        .iter()
        .zip(stage.take_streams(100))
    {
        let hex = |text: &str| String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")));
        let gap = |missing: usize| hex(&format!("[{missing} bytes missing in capture file]\0"));
        let same = |pairs: &mut dyn Iterator<Item = (u8, u8)>| {
            pairs.take_while(|(one, other)| one == other).count() / 2
        };
        let after = same(&mut followed.bytes().rev().zip(whole.bytes().rev()));
        let before = same(&mut followed.bytes().zip(whole.bytes()));
        assert!(before > 400_000 && after >= 5000, "{before} {after}");
        // Bytes beside the gap can equal those of its marker by chance.
        let least = whole.len() / 2 - before - after;
        assert!((least..least + 16).any(|missing| followed.contains(&gap(missing))));
    }
}

#[test]
fn a_truncated_buffer_does_not_hurt_the_program() {
    let stage = borrowed();
    let capture = stage.capture("--pid $1 --write file", 1);
    signal(&capture, Signal::STOP);
    fs::write(stage.stats_file().unwrap(), "").unwrap();
    stage.order("talk 100 100");
}

#[test]
fn a_second_capture_is_refused_until_the_first_is_killed() {
    let stage = borrowed();
    let first = stage.capture("--pid $1 --write first", 1);
    let refusal = stage.refusal("\"$0\" capture --pid $1 --write second");
    assert_says(&refusal, "is being captured already");
    assert!(has_buffer(&stage) && !stage.host.path("second").exists());

    stage.give("talk 2000 100");
    let has_packets = || fs::metadata(stage.host.path("first")).unwrap().len() > 1000;
    first.await_state("write", || has_packets().then_some(()));
    drop(first);
    await_no_buffer(&stage);
    let has_talked = || stage.client.output().stdout.matches("done").count() == 3;
    (stage.client).await_state("talk", || has_talked().then_some(()));

    stage.take_streams(100);
    let second = stage.capture("--pid $1 --write second", 1);
    stage.order("talk 5 100");
    interrupt(second);
    assert!(follow(&stage, "second", 1) == [stage.take_streams(100)]);
}

#[test]
fn a_forked_child_is_left_out_and_a_killed_process_leaves_no_payload() {
    let stage = borrowed();
    let capture = stage.capture("--pid $1 --write file", 1);
    stage.order("talk 5 100, fork 127.0.0.1, talk 5 100");
    signal(&stage.client, Signal::KILL);
    assert_says(&capture.finish().stderr, "has ended");
    assert_eq!(stage.stats_file(), None);
    assert_eq!(stage.tshark("-r file -Y !(tcp.port==7001)"), "");
    assert!(follow(&stage, "file", 1) == [stage.take_streams(100)]);
}

#[test]
fn a_capture_waits_for_the_first_borrow_and_ends_when_its_pipe_closes() {
    let stage = Stage::local();
    stage.order("open tcp 127.0.0.1");
    let capture = stage.shell("\"$0\" capture --pid $1 --fd 101 | tcpdump -c 1 -qnr -");
    await_output(&capture, "waiting for python3");
    assert_says(&capture.output().stderr, "no socket has such a descriptor");
    stage.order("open udp 127.0.0.1, borrow");
    assert_says(&capture.finish().stdout, "UDP, length 8");
    await_no_buffer(&stage);
}

#[test]
fn another_user_is_refused() {
    if !is_root("only root can become another user") {
        return;
    }
    let stage = borrowed();
    let as_nobody = "cp \"$0\" accel && \
                     setpriv --reuid 65534 --regid 65534 --clear-groups ./accel capture --pid $1 | cat";
    assert_says(&stage.refusal(as_nobody), "only its own user and root");

    let file = stage.stats_file().unwrap();
    fs::set_permissions(file, Permissions::from_mode(0o666)).unwrap();
    assert_says(&stage.refusal(as_nobody), "only its owner and root");
    let as_owner = stage.refusal("\"$0\" capture --pid $1 --write file");
    assert_says(&as_owner, "another user could read its stats file");
    assert!(!has_buffer(&stage));
}

#[test]
fn an_output_that_is_unfit_is_refused() {
    let stage = borrowed();
    for (script, expected) in [
        (
            "script -qec \"$0 capture --pid $1\" /dev/null",
            "not for a terminal",
        ),
        (
            "script -qec \"$0 capture --pid $1 -w /dev/tty\" /dev/null",
            "not for a terminal",
        ),
        (
            "mkfifo -m 644 fifo && \"$0\" capture --pid $1 -w fifo",
            "another user could read it",
        ),
        (
            "ln -s orders link && \"$0\" capture --pid $1 -w link",
            "it is a link",
        ),
        ("\"$0\" capture --pid $1 -w stats", "not a file or a pipe"),
        ("\"$0\" capture --pid $1 -w /dev/full", "No space left"),
        (
            "\"$0\" capture --name absent -w file",
            "no stats for a process named",
        ),
    ] {
        assert_says(&stage.refusal(script), expected);
    }
    stage.order("talk 5 100");
}
