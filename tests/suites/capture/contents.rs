//! What a capture holds.

use std::fs;
use std::os::unix::fs::MetadataExt;

use sockaccel_tests::can_use_nic_rings;

use crate::stage::{Stage, interrupt};

const CHECKSUMS: &str =
    "-o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE -o udp.check_checksum:TRUE";
/// Malformed packets, wrong checksums, gaps, retransmissions and the like.
const FAULTS: &str = "_ws.malformed||_ws.expert.severity>=warning||tcp.analysis.flags";

/// What tshark's "follow" shows of the first TCP streams: for each, the hex of what the client sent
/// and of what it received.
pub fn follow(stage: &Stage, file: &str, streams: usize) -> Vec<[String; 2]> {
    let each = (0..streams).map(|stream| format!(" -z follow,tcp,raw,{stream}"));
    let text = stage.tshark(&format!("-r {file} -q{}", each.collect::<String>()));
    let of_section = |section: &str| {
        let (heading, lines) = section.split_once("Node 1:").unwrap();
        let is_server_first = heading.ends_with(":7000\n");
        let mut directions = [String::new(), String::new()];
        for line in lines.lines().skip(1).filter(|line| !line.starts_with('=')) {
            directions[usize::from(line.starts_with('\t') != is_server_first)] += line.trim();
        }
        directions
    };
    text.split("Follow:").skip(1).map(of_section).collect()
}

fn assert_follows(stage: &Stage, file: &str, mut expected: Vec<[String; 2]>) {
    let mut followed = follow(stage, file, expected.len());
    followed.sort();
    expected.sort();
    let lengths =
        |streams: &[[String; 2]]| Vec::from_iter(streams.concat().iter().map(String::len));
    assert_eq!(lengths(&followed), lengths(&expected));
    assert!(followed == expected);
}

/// The payloads of the datagrams that were sent and received, by the capture's own flag.
fn datagrams(stage: &Stage, file: &str) -> [Vec<String>; 2] {
    let fields = "-T fields -e frame.packet_flags_direction -e udp.dstport -e udp.payload";
    let mut directions = [Vec::new(), Vec::new()];
    for line in stage.tshark(&format!("-r {file} -Y udp {fields}")).lines() {
        let [direction, port, payload] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        assert_eq!(direction.ends_with('2'), port == "7000", "{line}");
        directions[usize::from(port != "7000")].push(payload.to_owned());
    }
    directions
}

fn assert_none(stage: &Stage, file: &str, filter: &str) {
    assert_eq!(
        stage.tshark(&format!("-r {file} {CHECKSUMS} -Y {filter}")),
        ""
    );
}

#[test]
fn tshark_follows_local_streams_of_several_threads_to_exactly_their_bytes() {
    let stage = Stage::local();
    stage.order("open tcp 127.0.0.1, open tcp ::1, open tcp 127.0.0.1, borrow");
    let before = [100, 101, 102].map(|fd| stage.take_streams(fd));
    fs::write(stage.host.path("file"), "an old file that anyone can read").unwrap();
    let capture = stage.capture("--pid $1 --write file", 1);
    stage.order("talk 5 0 1 100 3000 70000");
    stage.give("exit");
    let said = capture.finish().stderr;
    assert!(
        said.contains("has ended") && said.ends_with(" 0 dropped\n"),
        "{said}"
    );

    assert_eq!(
        fs::metadata(stage.host.path("file")).unwrap().mode() & 0o777,
        0o600
    );
    assert_follows(
        &stage,
        "file",
        [100, 101, 102].map(|fd| stage.take_streams(fd)).into(),
    );
    // The sequence numbers count from the start of each stream.
    let first = before[0][0].len() / 2 + 1;
    assert_none(
        &stage,
        "file",
        &format!("{FAULTS}||(tcp.seq==1&&tcp.seq_raw!={first})"),
    );
}

#[test]
fn local_datagrams_of_the_chosen_descriptor_are_captured() {
    let stage = Stage::local();
    stage.order("open udp 127.0.0.1, open udp ::1, open tcp ::1, borrow");
    for fd in [100, 101] {
        stage.take_streams(fd);
        let capture = stage.capture(&format!("--pid $1 --fd 7-9,{fd} >file"), 1);
        stage.order("talk 2 0 1 1400 65507");
        assert!(interrupt(capture).ends_with(": 16 captured, 0 dropped\n"));
        assert!(datagrams(&stage, "file") == ["sent", "received"].map(|it| stage.take_log(it, fd)));
        assert_none(&stage, "file", &format!("{FAULTS}||tcp"));
    }
    assert_eq!(
        fs::metadata(stage.host.path("file")).unwrap().mode() & 0o777,
        0o600
    );
}

#[test]
fn a_stream_is_there_once_if_both_ends_are_captured_and_anew_if_its_addresses_are_reused() {
    let stage = Stage::local();
    stage.order("open tcp 127.0.0.1 7001, borrow");
    stage.take_streams(100);
    let capture = stage.capture("--name python3 --write file", 2);
    stage.order("talk 10 1 3000");
    let first = stage.take_streams(100);
    stage.order("reset, open tcp 127.0.0.1 7001, borrow");
    let warm_up = stage.take_streams(100);
    stage.order("talk 10 1 3000");
    let second = stage.take_streams(100);
    interrupt(capture);

    let followed = follow(&stage, "file", 2);
    assert!(followed.contains(&first));
    let is_second = |stream: &[String; 2]| is_tail(stream, &warm_up, &second);
    assert!(followed.iter().any(is_second));
    assert_none(&stage, "file", &format!("({FAULTS})&&tcp.flags.syn==0"));
}

/// Whether each direction of `followed` is the end of `warm_up`, and then all of `talk`.
fn is_tail(followed: &[String; 2], warm_up: &[String; 2], talk: &[String; 2]) -> bool {
    (0..2).all(|way| {
        (followed[way].strip_suffix(&talk[way])).is_some_and(|rest| warm_up[way].ends_with(rest))
    })
}

#[test]
fn tcpdump_reads_a_pipe_with_a_count_and_a_snap_length() {
    let stage = Stage::local();
    stage.order("open udp 127.0.0.1 7001, borrow");
    let arguments = "--pid $1 --count 3 --snap-length 50 | tee file | tcpdump -qtnr -";
    let capture = stage.capture(arguments, 1);
    stage.order("talk 5 1000");
    let out = "IP 127.0.0.1.7001 > 127.0.0.1.7000: UDP, length 1000\n";
    let back = "IP 127.0.0.1.7000 > 127.0.0.1.7001: UDP, length 1000\n";
    assert_eq!(capture.finish().stdout, [out, back, out].concat());
    let lengths = stage.tshark("-r file -T fields -e frame.len -e frame.cap_len");
    assert_eq!(lengths, "1042\t50\n".repeat(3));
}

fn frames_are_captured(ring: &str) {
    if !can_use_nic_rings() {
        return;
    }
    let stage = Stage::on_nic(ring);
    stage.order("open tcp 10.9.0.2, open tcp fd09::2, open udp fd09::2, open udp 10.9.0.2, borrow");
    let capture = stage.capture("--name python3 --fd 100-102 --write file", 1);
    // The flows may have been idle for long enough to go back.
    stage.order("borrow");
    let warm_ups = [100, 101, 102].map(|fd| stage.take_streams(fd));
    stage.order("talk 10 1 100 1400");
    assert!(interrupt(capture).ends_with(" 0 dropped\n"));

    let followed = follow(&stage, "file", 2);
    for (fd, warm_up) in (100..102).zip(&warm_ups) {
        let talk = stage.take_streams(fd);
        assert!(
            followed
                .iter()
                .any(|stream| is_tail(stream, warm_up, &talk))
        );
    }
    let datagrams = datagrams(&stage, "file").map(|payloads| payloads.concat());
    assert!(is_tail(&datagrams, &warm_ups[2], &stage.take_streams(102)));
    // A veth peer leaves its checksums unfinished.
    let wrong_sum = "ip.checksum.status!=1||tcp.checksum.status!=1||udp.checksum.status!=1";
    let faults =
        format!("_ws.malformed||(ip&&udp)||(frame.packet_flags_direction==2&&({wrong_sum}))");
    assert_none(&stage, "file", &faults);
}

#[test]
fn frames_are_captured_on_xdp() {
    frames_are_captured("xdp");
}

#[test]
fn frames_are_captured_on_the_model_nic() {
    frames_are_captured("model");
}

#[test]
fn frames_are_captured_on_ipoib() {
    frames_are_captured("model_ipoib");
}
