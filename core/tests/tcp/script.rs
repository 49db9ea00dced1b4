//! Tables of "this in, that out" for one engine. Each line is `action => results`.
//!
//! A segment is `0:100 P ack 5 win 9000 sack 7:9 ts 3/4`: its bytes (or just its sequence number),
//! flags other than ACK (`-` removes that), and fields. Numbers count from each stream's start.
//! A result shows `win` and `ts` only in tables that mention them in one.

use sockaccel_core::proto::tcp::{
    Engine, Flags, Header, Micros, Options, SackBlock, Segment, Snapshot, Terms, Timestamps,
    Verdict,
};

use crate::simulation::{self, MILLISECOND, opened};

/// A round trip of 10 ms makes the retransmission timeout 210 ms.
pub const TERMS: Terms = Terms {
    send_scale: 0,
    receive_scale: 0,
    receive_buffer: 60_000,
    ..simulation::TERMS
};
const PEERS_WINDOW: u16 = 60_000;

pub fn check(table: &str) {
    check_with(TERMS, table);
}

pub fn check_with(terms: Terms, table: &str) {
    check_from(terms, |_| {}, table);
}

/// Runs the table with sequence numbers far from wrapping and close to it.
pub fn check_from(terms: Terms, prepare: impl Fn(&mut Snapshot), table: &str) {
    let rows = table.lines().filter_map(|line| line.split_once("=>"));
    let mentions = |word| rows.clone().any(|(_, results)| results.contains(word));
    for origin in [5000, u32::MAX - 1500, i32::MAX as u32 - 1500] {
        let windows = [terms.receive_buffer as u32, PEERS_WINDOW.into()];
        let mut snapshot = opened([origin; 2], windows);
        snapshot.timestamp = mentions(" ts ").then_some(100);
        prepare(&mut snapshot);
        let mut stage = Stage {
            engine: Engine::new(terms, snapshot, Options::default(), 0),
            origin,
            now: 0,
            shows_window: mentions(" win "),
            results: Vec::new(),
        };
        for (number, (action, expected)) in rows.clone().enumerate() {
            let found = stage.play(action);
            assert_eq!(
                found,
                expected.trim(),
                "row {}: {}",
                number + 1,
                action.trim()
            );
        }
    }
}

struct Stage {
    engine: Engine,
    origin: u32,
    now: Micros,
    shows_window: bool,
    results: Vec<String>,
}

impl Stage {
    fn play(&mut self, action: &str) -> String {
        let stop_cause = self.engine.stop_cause();
        let words: Vec<_> = action.split_whitespace().collect();
        match words[..] {
            ["start"] => {}
            ["write", len, ref more @ ..] => {
                let room = self.engine.send_space(number(len));
                let len = room[0].len() + room[1].len();
                self.engine.commit(len, more == ["more"], self.now);
            }
            ["read", len] => self.engine.consume(number(len)),
            ["unread"] => self.results.push(self.engine.unread_len().to_string()),
            ["writable"] => self.results.push(self.engine.is_writable().to_string()),
            ["cwnd"] => (self.results).push(self.engine.totals().congestion_window.to_string()),
            ["ssthresh"] => {
                (self.results).push(self.engine.gauges().slow_start_threshold.to_string())
            }
            ["quickack"] => self.engine.acknowledge_now(),
            ["options", ref names @ ..] => self.engine.set_options(Options {
                no_delay: names.contains(&"nodelay"),
                cork: names.contains(&"cork"),
            }),
            ["wait", milliseconds] => self.wait(number::<Micros>(milliseconds) * MILLISECOND),
            ["pause", milliseconds] => self.now += number::<Micros>(milliseconds) * MILLISECOND,
            _ => self.receive(&words),
        }
        self.transmit();
        if let Some(reason) = self
            .engine
            .stop_cause()
            .filter(|&new| Some(new) != stop_cause)
        {
            self.results.push(format!("{reason:?}"));
        }
        std::mem::take(&mut self.results).join(", ")
    }

    fn wait(&mut self, time: Micros) {
        let end = self.now + time;
        while let Some(deadline) = self.engine.next_timeout().filter(|&at| at <= end) {
            self.now = deadline;
            self.engine.on_timeout(deadline);
            self.transmit();
            assert_ne!(self.engine.next_timeout(), Some(deadline));
        }
        self.now = end;
    }

    fn receive(&mut self, words: &[&str]) {
        let absolute = |word: &str| self.origin.wrapping_add_signed(number(word));
        let block = |word: &str| {
            let (start, end) = word.split_once(':').unwrap_or((word, word));
            SackBlock {
                start: absolute(start),
                end: absolute(end),
            }
        };
        let bytes = block(words[0]);
        let payload = vec![0; bytes.end.wrapping_sub(bytes.start) as usize];
        let mut segment = Segment {
            payload: &payload,
            ..Segment::default()
        };
        let header = &mut segment.header;
        (header.sequence, header.flags) = (bytes.start, Flags::ACK);
        (header.acknowledgement, header.window) = (self.origin, PEERS_WINDOW);
        let mut words = words[1..].iter().copied();
        while let Some(word) = words.next() {
            let mut value = || words.next().unwrap();
            match word {
                "ack" => header.acknowledgement = absolute(value()),
                "win" => header.window = number(value()),
                "sack" => header.sacks.push(block(value())),
                "ts" => {
                    let (value, echo) = value().split_once('/').unwrap();
                    let (value, echo) = (number(value), number(echo));
                    header.timestamps = Some(Timestamps { value, echo });
                }
                "waited" => segment.waited = number::<Micros>(value()) * MILLISECOND,
                "unknown" => segment.has_unknown_option = true,
                letter => header.flags.0 ^= 1 << "FSRP-UEW".find(letter).unwrap(),
            }
        }
        match self.engine.on_segment(&segment, self.now) {
            Verdict::Taken => {}
            verdict => self.results.push(format!("{verdict:?}")),
        }
    }

    fn transmit(&mut self) {
        while self.engine.wants_to_transmit() {
            if let Some(transmit) = self.engine.poll_transmit(self.now) {
                let len = transmit.payload_len();
                let header = transmit.header;
                self.results.push(self.describe(&header, len));
            }
        }
    }

    fn describe(&self, header: &Header, len: usize) -> String {
        let relative = |number: u32| number.wrapping_sub(self.origin) as i32;
        let start = relative(header.sequence);
        let mut text = match len {
            0 => start.to_string(),
            _ => format!("{start}:{}", start + len as i32),
        };
        assert_eq!(header.flags | Flags::PSH, Flags::ACK | Flags::PSH);
        if header.flags.has_any(Flags::PSH) {
            text += " P";
        }
        if header.acknowledgement != self.origin || len == 0 {
            text += &format!(" ack {}", relative(header.acknowledgement));
        }
        if self.shows_window {
            text += &format!(" win {}", header.window);
        }
        for block in &header.sacks {
            text += &format!(" sack {}:{}", relative(block.start), relative(block.end));
        }
        if let Some(Timestamps { value, echo }) = header.timestamps {
            text += &format!(" ts {value}/{echo}");
        }
        text
    }
}

fn number<T: std::str::FromStr<Err: std::fmt::Debug>>(word: &str) -> T {
    word.parse().unwrap()
}
