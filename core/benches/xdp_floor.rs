//! The round trip of a bare XDP ping-pong on a veth pair: no sockets, parsing or dispatch.
//!
//! It needs root and `ip`, and works in a network namespace of its own.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

use rustix::thread::{CpuSet, UnshareFlags, sched_getaffinity, sched_setaffinity};
use sockaccel_core::config;
use sockaccel_core::proto::{FlowKey, Framing, HeaderTemplate, Protocol};
use sockaccel_core::ring::nic::device::{Frames, Nic};
use sockaccel_core::ring::{FlowTag, xdp};
use sockaccel_core::stats::{self, Path, RingStats};
use sockaccel_core::sys::network::{self, Interface};

const PAYLOAD: usize = 64;
const ROUND_TRIPS: usize = 300_000;

struct End {
    nic: Box<dyn Nic>,
    frame: Vec<u8>,
}

impl End {
    fn open(own: &Interface, other: &Interface) -> Self {
        let address = |end: &Interface| SocketAddr::from(([192, 0, 2, end.index as u8], 9000));
        let stats = RingStats::open(Path::Xdp, 0);
        let mut nic = xdp::open(own, config::current(), false, stats).expect("a ring");
        let tag = FlowTag::from_bits(1 << 16).expect("a tag");
        (nic.install(&FlowKey::bound(Protocol::Udp, address(own)), tag)).expect("a rule");
        let framing = Framing {
            mac: own.mac,
            vlan: None,
            accepts_unfinished_checksum: false,
        };
        let (from, to) = (address(own), address(other));
        let mut template = HeaderTemplate::new(&framing, other.mac, from, to, 64, 0, true);
        let mut frame = vec![7; template.len() + PAYLOAD];
        template.finish(&mut frame, false);
        Self { nic, frame }
    }

    fn send(&mut self) {
        let mut write = |frame: &mut [u8]| frame.copy_from_slice(&self.frame);
        assert!(self.nic.queue(self.frame.len(), &mut write));
        self.nic.flush();
    }

    fn receive(&mut self) {
        let mut frames = Frames::new();
        let arrived = (0..1 << 30).any(|_| {
            self.nic.receive(&mut frames);
            !frames.is_empty()
        });
        assert!(arrived, "a frame was lost");
        // SAFETY: the device keeps the bytes readable until it gets the buffer back.
        std::hint::black_box(unsafe { &*frames[0].bytes }.last().copied());
        self.nic.refill(&[frames[0].buffer]);
    }
}

fn make_veth_pair() -> [Interface; 2] {
    // SAFETY: no descriptor table is unshared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.expect("root");
    for command in [
        "link add near index 11 type veth peer name far index 12",
        "link set near up",
        "link set far up",
    ] {
        let status = Command::new("ip").args(command.split(' ')).status();
        assert!(status.expect("ip").success());
    }
    [11, 12].map(|index| network::interface(index).expect("the pair"))
}

fn pin_to_allowed_cpu(allowed: &CpuSet, position: usize) {
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let mut only = CpuSet::new();
    only.set(cpus.nth(position).expect("two CPUs"));
    sched_setaffinity(None, &only).expect("an allowed CPU");
}

fn main() {
    let [near, far] = make_veth_pair();
    let (mut client, mut server) = (End::open(&near, &far), End::open(&far, &near));
    let allowed = sched_getaffinity(None).expect("the allowed CPUs");
    let echo = std::thread::spawn(move || {
        pin_to_allowed_cpu(&allowed, 0);
        for _ in 0..ROUND_TRIPS {
            server.receive();
            server.send();
        }
    });
    pin_to_allowed_cpu(&allowed, 1);
    let round_trip = |_| {
        let started = Instant::now();
        client.send();
        client.receive();
        started.elapsed()
    };
    let mut times: Vec<_> = (0..ROUND_TRIPS).map(round_trip).collect();
    echo.join().expect("the server");
    times.sort();
    let [median, p99, p999] =
        [500, 990, 999].map(|permille| times[ROUND_TRIPS * permille / 1000].as_secs_f64() * 1e6);
    println!("bare XDP round trip: median {median:.2} µs, p99 {p99:.2} µs, p99.9 {p999:.2} µs");
    stats::withdraw();
}
