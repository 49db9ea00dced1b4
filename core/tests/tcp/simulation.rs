//! Pairs of engines, the programs that use them, and a path that mistreats their segments.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fastrand::Rng;
use sockaccel_core::proto::tcp::{
    Engine, Header, Micros, Options, Segment, Snapshot, StopCause, Terms, Verdict, Window,
};

pub const MILLISECOND: Micros = 1000;
pub const SECOND: Micros = 1000 * MILLISECOND;
const MOST_EVENTS: usize = 2_000_000;

pub const TERMS: Terms = Terms {
    mss: 1000,
    receive_mss: 1000,
    send_scale: 7,
    receive_scale: 7,
    sack: true,
    send_buffer: 1 << 20,
    receive_buffer: 1 << 20,
    rtt: 10 * MILLISECOND,
    rtt_variance: MILLISECOND,
    congestion_window: 10,
    slow_start_threshold: u32::MAX,
};

/// Every stream repeats these bytes. Their number is a prime, so no buffer's size hides a slip.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 100_003];
    Rng::with_seed(1).fill(&mut bytes);
    bytes
});

fn stream_at(offset: usize, most: usize) -> &'static [u8] {
    let rest = &PATTERN[offset % PATTERN.len()..];
    &rest[..most.min(rest.len())]
}

/// A connection just after its handshake.
pub fn opened([ours, theirs]: [u32; 2], [our_window, their_window]: [u32; 2]) -> Snapshot {
    Snapshot {
        send_unacknowledged: ours,
        receive_next: theirs,
        window: Window {
            snd_wl1: theirs,
            snd_wnd: their_window,
            max_window: their_window,
            rcv_wnd: our_window,
            rcv_wup: theirs,
        },
        ..Snapshot::default()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Path {
    pub delay: Micros,
    /// The chances for each segment, in percent.
    pub loss: u8,
    pub duplication: u8,
    pub reordering: u8,
    /// The numbers of segments that are lost in any case, counted over both directions.
    pub doomed: Vec<usize>,
    /// The time that a segment with data takes to pass the bottleneck, and how many can wait.
    pub bottleneck: Option<(Micros, u64)>,
}

/// What a program does with its connection. The chances are in percent for each turn.
#[derive(Clone, Debug, Default)]
pub struct Habits {
    pub total: usize,
    pub starts_at: Micros,
    /// Of one read or write. Zero means as much as possible, with no pause.
    pub largest_call: usize,
    pub options: Options,
    pub more: u8,
    pub stalls: u8,
    pub rebuilds: u8,
}

pub struct End {
    pub engine: Engine,
    pub read: usize,
    terms: Terms,
    habits: Habits,
    written: usize,
    wakes_at: Option<Micros>,
    /// The furthest that this end has let its peer send.
    window_end: u32,
}

impl End {
    fn take_turn(&mut self, rng: &mut Rng, now: Micros) {
        let largest = self.habits.largest_call;
        let mut call_len = || {
            if largest == 0 {
                usize::MAX
            } else {
                rng.usize(1..=largest)
            }
        };
        self.write(call_len(), call_len() % 100 < self.habits.more.into(), now);
        self.read(call_len());
        if rng.u8(..100) < self.habits.rebuilds {
            self.rebuild(now);
        }
        let may_write = self.written < self.habits.total && self.engine.is_writable();
        self.wakes_at = match rng.u8(..100) < self.habits.stalls {
            true => Some(now + rng.u64(..3 * SECOND)),
            false => (may_write || self.engine.unread_len() > 0).then(|| now + rng.u64(1..200)),
        };
    }

    fn write(&mut self, most: usize, more: bool, now: Micros) {
        let bytes = stream_at(self.written, most.min(self.habits.total - self.written));
        let mut len = 0;
        for room in self.engine.send_space(bytes.len()) {
            room.copy_from_slice(&bytes[len..][..room.len()]);
            len += room.len();
        }
        if len > 0 {
            self.engine.commit(len, more, now);
            self.written += len;
        }
    }

    fn read(&mut self, most: usize) {
        let [unread, _] = self.engine.unread();
        let expected = stream_at(self.read, most.min(unread.len()));
        assert!(unread.starts_with(expected), "wrong bytes at {}", self.read);
        self.engine.consume(expected.len());
        self.read += expected.len();
    }

    fn rebuild(&mut self, now: Micros) {
        let snapshot = self.engine.snapshot(now);
        let (window, next) = (snapshot.window, snapshot.receive_next);
        // What Linux demands of TCP_REPAIR_WINDOW.
        assert!(window.max_window >= window.snd_wnd);
        assert!(ahead(window.snd_wl1, next.wrapping_add(window.rcv_wnd)) <= 0);
        assert!(ahead(window.rcv_wup, next) <= 0);
        self.engine = Engine::new(self.terms, snapshot, self.habits.options, now);
    }

    fn check_own_window(&mut self, header: &Header) {
        let scale = self.terms.receive_scale;
        let end = (header.acknowledgement).wrapping_add(u32::from(header.window) << scale);
        assert!(
            ahead(self.window_end, end) < 1 << scale,
            "the window shrank"
        );
        if ahead(end, self.window_end) > 0 {
            self.window_end = end;
        }
    }
}

fn ahead(number: u32, of: u32) -> i32 {
    number.wrapping_sub(of) as i32
}

#[derive(Clone)]
struct Packet {
    to: usize,
    header: Header,
    payload: Vec<u8>,
}

/// The ends 2n and 2n + 1 are peers.
pub struct World {
    pub ends: Vec<End>,
    pub now: Micros,
    pub segments: usize,
    pub overflows: usize,
    path: Path,
    rng: Rng,
    /// By the time of arrival, then in the order of sending.
    in_transit: BTreeMap<(Micros, usize, bool), Packet>,
    bottleneck_free_at: Micros,
}

impl World {
    pub fn new(path: Path, seed: u64) -> Self {
        Self {
            ends: Vec::new(),
            now: 0,
            segments: 0,
            overflows: 0,
            path,
            rng: Rng::with_seed(seed),
            in_transit: BTreeMap::new(),
            bottleneck_free_at: 0,
        }
    }

    /// Sequence numbers and timestamps start shortly before they wrap, signed or unsigned.
    pub fn connect(&mut self, terms: [Terms; 2], habits: [Habits; 2], has_timestamps: bool) {
        let mut near_wrap = |reach| (self.rng.u32(..2) << 31).wrapping_sub(self.rng.u32(..reach));
        let origins = [near_wrap(20_000), near_wrap(20_000)];
        let windows = terms.map(|terms| terms.receive_buffer.min(65_535) as u32);
        for (ours, habits) in habits.into_iter().enumerate() {
            let ours_first = |both: [u32; 2]| [both[ours], both[1 - ours]];
            let snapshot = Snapshot {
                timestamp: has_timestamps.then(|| near_wrap(500)),
                ..opened(ours_first(origins), ours_first(windows))
            };
            self.ends.push(End {
                window_end: snapshot.receive_next.wrapping_add(windows[ours]),
                engine: Engine::new(terms[ours], snapshot, habits.options, self.now),
                read: 0,
                terms: terms[ours],
                written: 0,
                wakes_at: Some(habits.starts_at),
                habits,
            });
        }
    }

    /// Runs until all is read and acknowledged.
    pub fn finish(&mut self) {
        self.run(|world| {
            world.ends.chunks(2).all(|pair| {
                let is_done = |from: &End, to: &End| {
                    to.read == from.habits.total && from.engine.outgoing_len() == 0
                };
                is_done(&pair[0], &pair[1]) && is_done(&pair[1], &pair[0])
            })
        });
    }

    pub fn run(&mut self, is_over: impl Fn(&Self) -> bool) {
        for _ in 0..MOST_EVENTS {
            if is_over(self) {
                return;
            }
            self.step();
        }
        panic!("no end in sight");
    }

    pub fn handovers(&self) -> Vec<StopCause> {
        self.ends
            .iter()
            .filter_map(|end| end.engine.stop_cause())
            .collect()
    }

    fn step(&mut self) {
        let deadlines =
            (self.ends.iter()).flat_map(|end| [end.wakes_at, end.engine.next_timeout()]);
        let arrival = self.in_transit.keys().next().map(|key| key.0);
        let next = deadlines.flatten().chain(arrival).min();
        self.now = self.now.max(next.expect("a deadlock"));
        let now = self.now;
        while let Some(first) = self
            .in_transit
            .first_entry()
            .filter(|first| first.key().0 <= now)
        {
            let Packet {
                to,
                header,
                payload,
            } = first.remove();
            let segment = Segment {
                header,
                has_unknown_option: false,
                waited: 0,
                payload: &payload,
            };
            assert_ne!(
                self.ends[to].engine.on_segment(&segment, now),
                Verdict::ForKernel
            );
            self.ends[to].wakes_at.get_or_insert(now);
            // Some segments are taken in a batch.
            if self.rng.bool() {
                self.transmit(to);
            }
        }
        for index in 0..self.ends.len() {
            let end = &mut self.ends[index];
            if end.engine.next_timeout().is_some_and(|at| at <= now) {
                end.engine.on_timeout(now);
            }
            if end.wakes_at.is_some_and(|at| at <= now) {
                end.take_turn(&mut self.rng, now);
            }
            self.transmit(index);
        }
    }

    fn transmit(&mut self, from: usize) {
        let to = from ^ 1;
        while self.ends[from].engine.wants_to_transmit() {
            let Some(transmit) = self.ends[from].engine.poll_transmit(self.now) else {
                continue;
            };
            let (header, payload) = (transmit.header, transmit.payload.concat());
            self.ends[from].check_own_window(&header);
            if !payload.is_empty() {
                let sacks_len = header.sacks.len() * 8 + header.sacks.len().min(1) * 4;
                assert!(payload.len() + sacks_len <= self.ends[from].terms.mss.into());
                let end = header.sequence.wrapping_add(payload.len() as u32);
                assert!(
                    ahead(end, self.ends[to].window_end) <= 0,
                    "beyond the window"
                );
            }
            self.carry(Packet {
                to,
                header,
                payload,
            });
        }
        assert_eq!(self.ends[from].engine.poll_transmit(self.now), None);
    }

    fn carry(&mut self, packet: Packet) {
        let (path, number) = (&self.path, self.segments);
        self.segments += 1;
        if path.doomed.contains(&number) || self.rng.u8(..100) < path.loss {
            return;
        }
        let mut leaves_at = self.now;
        if let Some((pace, queue)) = path.bottleneck.filter(|_| !packet.payload.is_empty()) {
            if self.bottleneck_free_at > self.now + pace * queue {
                self.overflows += 1;
                return;
            }
            leaves_at = self.bottleneck_free_at.max(self.now) + pace;
            self.bottleneck_free_at = leaves_at;
        }
        let arrives_at = leaves_at + path.delay;
        let late = arrives_at + self.rng.u64(..=4 * path.delay);
        if self.rng.u8(..100) < path.duplication {
            self.in_transit.insert((late, number, true), packet.clone());
        }
        let is_late = self.rng.u8(..100) < path.reordering;
        let key = (if is_late { late } else { arrives_at }, number, false);
        self.in_transit.insert(key, packet);
    }
}
