//! Runs a test's body in a process of its own, whose libibverbs is the model NIC.

use std::collections::HashMap;
use std::env;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::process::{Command, exit};
use std::sync::LazyLock;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketType};

use crate::proto::{Framing, HeaderTemplate};
use crate::ring::nic::device::{Frame, Frames, Nic};
use crate::ring::verbs::open;
pub use crate::ring::xdp::tests::wire::*;
use crate::stats::Reason;
use crate::sys::await_condition;
use crate::sys::private_fd::Registry;

const PASSED: i32 = 76;
const SKIPPED: i32 = 77;

/// A virtual machine is given one that is already built.
static LIBRARY_DIRECTORY: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("MODEL_NIC_DIRECTORY").map_or_else(build, PathBuf::from));

fn build() -> PathBuf {
    let directory = env::current_exe().unwrap().with_file_name("model-nic");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/model-nic/build.sh");
    let status = Command::new(script).arg(&directory).status().unwrap();
    assert!(
        status.success(),
        "the model NIC needs gcc and libibverbs-dev"
    );
    directory
}

/// The model's counts.
pub type Report = HashMap<String, u64>;

/// Runs the calling test again, where only the call with these settings runs its `body`. A
/// violation or a leak fails the test. There is no report in that process, nor after a skip.
pub fn on_model(refuse: &str, inject: &str, body: impl FnOnce(&Wire)) -> Option<Report> {
    on_model_with(&[], refuse, inject, body)
}

/// The same on a NIC with these traits.
pub fn on_model_that_has(traits: &str, body: impl FnOnce(&Wire)) -> Option<Report> {
    on_model_with(&[("MODEL_NIC_TRAITS", traits)], "", "", body)
}

/// The same with more environment variables.
pub fn on_model_with(
    variables: &[(&str, &str)],
    refuse: &str,
    inject: &str,
    body: impl FnOnce(&Wire),
) -> Option<Report> {
    let usual = [
        ("MODEL_NIC_INTERFACE", "near"),
        ("MODEL_NIC_REFUSE", refuse),
        ("MODEL_NIC_INJECT", inject),
    ];
    let settings = [variables, &usual].concat();
    if env::var_os("MODEL_NIC_REPORT").is_some() {
        if (settings.iter()).all(|(name, value)| env::var(name).as_deref() == Ok(value)) {
            exit(
                Wire::new(1)
                    .map(|wire| body(&wire))
                    .map_or(SKIPPED, |()| PASSED),
            );
        }
        return None;
    }
    let report = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", "--nocapture"])
        .arg(std::thread::current().name().unwrap())
        .envs(settings.iter().copied())
        .env("MODEL_NIC_REPORT", report.path())
        .env("LD_LIBRARY_PATH", &*LIBRARY_DIRECTORY)
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    if output.status.code() == Some(SKIPPED) {
        // The test harness hides what eprintln prints.
        std::io::stderr().write_all(&output.stderr).unwrap();
        return None;
    }
    assert_eq!(output.status.code(), Some(PASSED), "{settings:?}: {errors}");

    let text = std::fs::read_to_string(report).unwrap();
    let report: Report = (text.lines().filter_map(|line| line.split_once(' ')))
        .map(|(name, count)| (name.to_owned(), count.parse().unwrap()))
        .collect();
    assert_eq!(report["contexts_opened"], report["contexts_closed"]);
    assert_eq!(report["rules_created"], report["rules_destroyed"]);
    assert_eq!(report["handles_created"], report["handles_destroyed"]);
    assert_eq!(report["groups_attached"], report["groups_detached"]);
    Some(report)
}

pub fn open_on(wire: &Wire, name: &str) -> Result<Box<dyn Nic>, Reason> {
    open(&interface(name), wire.stats.clone()).map_err(Reason::from)
}

pub fn open_near(wire: &Wire) -> Box<dyn Nic> {
    open_on(wire, "near").unwrap()
}

/// Waits for one frame, and keeps its buffer.
pub fn next_frame(nic: &mut dyn Nic) -> (Frame, Vec<u8>) {
    let mut frames = Frames::new();
    await_condition(TEST_TIMEOUT, || {
        nic.receive(&mut frames);
        !frames.is_empty()
    });
    assert_eq!(frames.len(), 1);
    // SAFETY: the buffer has not been refilled.
    (frames[0], unsafe { &*frames[0].bytes }.to_vec())
}

/// Queues a datagram for the far end.
pub fn queue_datagram(
    nic: &mut dyn Nic,
    vlan: Option<u16>,
    ends: (&str, &str),
    payload: &[u8],
) -> bool {
    let framing = Framing {
        mac: NEAR_MAC,
        vlan,
        accepts_unfinished_checksum: false,
    };
    queue_framed(nic, (&framing, FAR_MAC), ends, payload)
}

pub fn queue_framed(
    nic: &mut dyn Nic,
    (framing, next_hop): (&Framing, [u8; 6]),
    (from, to): (&str, &str),
    payload: &[u8],
) -> bool {
    let (from, to) = (from.parse().unwrap(), to.parse().unwrap());
    let mut template = HeaderTemplate::new(framing, next_hop, from, to, 64, 0, true);
    let (headers, offloaded) = (template.len(), nic.offloads_checksums());
    nic.queue(headers + payload.len(), &mut |frame| {
        frame[headers..].copy_from_slice(payload);
        template.finish(frame, offloaded);
    })
}

pub fn send_frame(name: &str, frame: &[u8]) {
    let socket = rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    // SAFETY: an address holds only numbers, and the lengths are those of the arguments.
    let sent = unsafe {
        let to = libc::sockaddr_ll {
            sll_ifindex: interface(name).index as _,
            ..std::mem::zeroed()
        };
        let (fd, bytes, size) = (socket.as_raw_fd(), frame.as_ptr().cast(), size_of_val(&to));
        libc::sendto(fd, bytes, frame.len(), 0, (&raw const to).cast(), size as _)
    };
    assert_eq!(sent, frame.len() as isize);
}

pub fn turns_readable(fd: RawFd) -> bool {
    // SAFETY: the callers' device keeps the descriptor open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let limit = TEST_TIMEOUT.try_into().unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit)) == Ok(1)
}

/// A payload that no link pads.
pub fn numbered(number: usize) -> Vec<u8> {
    format!("{number:032}").into_bytes()
}

/// The numbers in use, in order.
pub fn open_descriptors() -> Vec<RawFd> {
    let name = |entry: std::fs::DirEntry| entry.file_name().to_str().unwrap().parse().unwrap();
    let entries = std::fs::read_dir("/proc/thread-self/fd").unwrap();
    let mut numbers: Vec<RawFd> = entries.flatten().map(name).collect();
    // The listing's own has gone by now.
    numbers.retain(|fd| std::fs::read_link(format!("/proc/thread-self/fd/{fd}")).is_ok());
    numbers.sort_unstable();
    numbers
}

/// Moves every private descriptor as a program's dup2 would, and returns what took their numbers.
pub fn displace_private_descriptors() -> Vec<OwnedFd> {
    let intruder = std::fs::File::open("/dev/null").unwrap();
    let mut registry = Registry::lock();
    let numbers: Vec<_> = registry.within(0..=RawFd::MAX).collect();
    let displace = |number| {
        registry.vacate(number);
        rustix::io::fcntl_dupfd_cloexec(&intruder, number).unwrap()
    };
    numbers.into_iter().map(displace).collect()
}
