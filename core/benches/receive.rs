//! What a NIC ring itself spends on a received datagram, against a bare system call.
//!
//! The device is in memory and always has a full batch. Each datagram is checked, dispatched, put
//! into its socket's queue and copied out again.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use sockaccel_core::proto::{FlowKey, Framing, HeaderTemplate, Protocol};
use sockaccel_core::ring::nic::device::{Frame, Frames, Nic};
use sockaccel_core::ring::nic::{Inbox, NicRing, Obstacle, Steering, Subscription};
use sockaccel_core::ring::{BATCH, FlowOwner, FlowTag};
use sockaccel_core::stats::{self, Path, Reason, RingStats};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::private_fd::Passed;
use sockaccel_core::sys::span::SpanMut;

const PAYLOAD: usize = 64;
const ROUNDS: usize = 15;
const BATCHES: usize = 10_000;
const FRAMING: Framing = Framing {
    mac: [2, 0, 0, 0, 0, 1],
    vlan: None,
    accepts_unfinished_checksum: false,
};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[derive(Clone, Copy)]
struct Case {
    rules: usize,
    /// How many of the rules get traffic, a batch at a time.
    active: usize,
    /// Flow tags and checksums come from the device, as on verbs, or not, as on XDP.
    offloads: bool,
}

struct Memory {
    case: Case,
    flows: Vec<(Vec<u8>, FlowTag)>,
    turn: usize,
}

// SAFETY: the frames are never changed or freed.
unsafe impl Nic for Memory {
    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> Result<(), Reason> {
        let source = SocketAddr::from(([192, 0, 2, 2], 9000));
        let mut template =
            HeaderTemplate::new(&FRAMING, FRAMING.mac, source, key.local(), 64, 0, true);
        let mut frame = vec![7; template.len() + PAYLOAD];
        template.finish(&mut frame, false);
        self.flows.push((frame, tag));
        Ok(())
    }

    fn receive(&mut self, frames: &mut Frames) {
        let (bytes, tag) = &self.flows[self.turn];
        self.turn = (self.turn + 1) % self.case.active;
        frames.extend((0..BATCH as u64).map(|buffer| Frame {
            bytes: &raw const **bytes,
            buffer,
            tag: self.case.offloads.then_some(*tag),
            socket: 0,
            segment_size: 0,
            has_verified_checksums: self.case.offloads,
            stamp: Default::default(),
        }));
    }

    fn remove(&mut self, _: FlowKey) {}
    fn refill(&mut self, _: &[u64]) {}
    fn flush(&mut self) {}
    fn arm(&mut self) {}
    fn acknowledge(&mut self) {}

    fn largest_frame(&self) -> usize {
        0
    }

    fn offloads_checksums(&self) -> bool {
        false
    }

    fn queue(&mut self, _: usize, _: &mut dyn FnMut(&mut [u8])) -> bool {
        false
    }

    fn anchor(&self) -> Passed {
        KernelSocket(-1).into()
    }

    fn arrivals(&self) -> RawFd {
        -1
    }

    fn alarms(&self) -> Option<RawFd> {
        None
    }

    fn check_health(&mut self) -> Result<(), Obstacle> {
        Ok(())
    }
}

struct Nobody;

impl FlowOwner for Nobody {
    fn on_activity(&self) {}
    fn on_event(&self) {}
}

struct Rig {
    case: Case,
    ring: Arc<NicRing>,
    inboxes: Vec<Arc<Inbox>>,
    turn: usize,
}

impl Rig {
    fn new(case: Case) -> Self {
        let device = Box::new(Memory {
            case,
            flows: Vec::new(),
            turn: 0,
        });
        let ring = Arc::new(NicRing::new(
            0,
            Path::Verbs,
            FRAMING,
            device,
            RingStats::open(Path::Verbs, 0),
        ));
        let new_inbox = |_| {
            Arc::new(
                ring.new_inbox(212_992, false, Arc::new(Nobody))
                    .expect("memory"),
            )
        };
        let inboxes: Vec<_> = (0..case.rules).map(new_inbox).collect();
        let subscriptions = inboxes
            .iter()
            .zip(10_000..)
            .map(|(inbox, port)| Subscription {
                key: FlowKey::bound(Protocol::Udp, ([192, 0, 2, 1], port).into()),
                inbox: Arc::clone(inbox),
                heard: None,
                diversion: None,
            });
        Steering::default()
            .attach(&ring, subscriptions.collect())
            .expect("the device takes every rule");
        Self {
            case,
            ring,
            inboxes,
            turn: 0,
        }
    }

    /// Nanoseconds for each datagram.
    fn measure(&mut self) -> f64 {
        let (started, mut buffer, mut received) = (Instant::now(), [0; PAYLOAD], 0);
        for _ in 0..BATCHES {
            self.ring.poll();
            let inbox = &self.inboxes[self.turn];
            self.turn = (self.turn + 1) % self.case.active;
            while let Some(front) = inbox.front() {
                SpanMut::from(&mut buffer[..]).fill_from(front.payload);
                black_box(&buffer);
                inbox.pop(&front);
                received += 1;
            }
        }
        assert_eq!(received, BATCHES * BATCH);
        started.elapsed().as_nanos() as f64 / received as f64
    }
}

fn system_call() -> f64 {
    let started = Instant::now();
    (0..BATCHES).for_each(|_| _ = black_box(rustix::process::getppid()));
    started.elapsed().as_nanos() as f64 / BATCHES as f64
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn main() {
    let shapes = [(1, 1), (100, 1), (10_000, 1), (100, 100), (10_000, 10_000)];
    let cases = [true, false].map(|offloads| {
        shapes.map(|(rules, active)| Case {
            rules,
            active,
            offloads,
        })
    });
    let mut rigs: Vec<_> = cases.into_iter().flatten().map(Rig::new).collect();
    let (mut calls, mut samples, mut allocations) = (Vec::new(), vec![Vec::new(); rigs.len()], 0);
    for _ in 0..ROUNDS {
        calls.push(system_call());
        for (rig, samples) in rigs.iter_mut().zip(&mut samples) {
            let before = ALLOCATIONS.load(Relaxed);
            let sample = rig.measure();
            allocations += ALLOCATIONS.load(Relaxed) - before;
            samples.push(sample);
        }
    }
    let call = median(calls);
    println!("a bare system call: {call:.1} ns; allocations while receiving: {allocations}");
    println!(
        "{:>8} {:>8} {:>9} {:>8} {:>10}",
        "rules", "active", "offloads", "ns", "of a call"
    );
    for (Rig { case, .. }, samples) in rigs.iter().zip(samples) {
        let cost = median(samples);
        println!(
            "{:>8} {:>8} {:>9} {cost:>8.1} {:>10.2}",
            case.rules,
            case.active,
            case.offloads,
            cost / call
        );
    }
    stats::withdraw();
}
