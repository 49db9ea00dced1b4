//! Makes an engine and all that happens to it from arbitrary bytes. The fuzz target shares this.

use sockaccel_core::proto::tcp::{
    Engine, Flags, Header, Micros, Options, SackBlock, Segment, Snapshot, Terms, Timestamps, Window,
};

const LONGEST: usize = 3000;

/// Each byte of a stream follows from its sequence number, so a misplaced one shows.
fn stream(start: u32, len: usize) -> Vec<u8> {
    (0..len)
        .map(|offset| (start as usize + offset) as u8)
        .collect()
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn flag(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    /// Mostly small, as few large ones get past the first check.
    fn number(&mut self) -> u64 {
        let (kind, byte) = (self.byte() % 16, u64::from(self.byte()));
        match kind {
            0..=2 => 0,
            3..=5 => byte % 8,
            6..=9 => byte % 16 * 100,
            10..=12 => byte * 13,
            13 => (1u64 << (byte % 64)) - byte / 128,
            _ => !byte,
        }
    }

    fn len(&mut self) -> usize {
        self.number() as usize % LONGEST
    }

    fn near(&mut self, number: u32) -> u32 {
        number.wrapping_add(self.number() as u32)
    }

    fn terms(&mut self) -> Terms {
        Terms {
            mss: self.number() as u16,
            receive_mss: self.number() as u16,
            send_scale: self.number() as u8,
            receive_scale: self.number() as u8,
            sack: self.flag(),
            send_buffer: self.number() as usize,
            receive_buffer: self.number() as usize,
            rtt: self.number(),
            rtt_variance: self.number(),
            congestion_window: self.number() as u32,
            slow_start_threshold: self.number() as u32,
        }
    }

    fn snapshot(&mut self) -> Snapshot {
        let (receive_next, unread_len) = (self.near(0), self.len());
        let send_unacknowledged = self.near(0);
        Snapshot {
            send_unacknowledged,
            outgoing: stream(send_unacknowledged, self.len()),
            sent: self.number() as usize,
            receive_next,
            unread: stream(receive_next.wrapping_sub(unread_len as u32), unread_len),
            window: Window {
                snd_wl1: self.near(receive_next),
                snd_wnd: self.near(0),
                max_window: self.near(0),
                rcv_wnd: self.near(0),
                rcv_wup: self.near(receive_next),
            },
            timestamp: self.flag().then(|| self.near(0)),
        }
    }

    fn header(&mut self, state: &Snapshot) -> Header {
        let acknowledgement = self.near(state.send_unacknowledged);
        // Further into a huge window, a segment would only test the allocator.
        let offset = Some(self.near(0)).filter(|offset| !(1 << 20..1 << 30).contains(offset));
        Header {
            sequence: state.receive_next.wrapping_add(offset.unwrap_or(0)),
            acknowledgement,
            flags: if self.byte() < 220 {
                Flags::ACK
            } else {
                Flags(self.byte())
            },
            window: self.number() as u16,
            timestamps: self.flag().then(|| Timestamps {
                value: self.near(0),
                echo: self.near(0),
            }),
            sacks: (0..self.byte() % 5)
                .map(|_| {
                    let start = self.near(acknowledgement);
                    SackBlock {
                        start,
                        end: self.near(start),
                    }
                })
                .collect(),
        }
    }
}

/// Panics if the engine does, hands out a wrong byte, or sends without end.
pub fn drive(input: &[u8]) {
    let input = &mut Input(input);
    let (terms, mut now) = (input.terms(), input.number());
    let mut engine = Engine::new(terms, input.snapshot(), Options::default(), now);
    while !input.0.is_empty() {
        let state = engine.snapshot(now);
        let unread_start = state.receive_next.wrapping_sub(state.unread.len() as u32);
        let counts_up = |(offset, &byte)| byte == (unread_start as usize + offset) as u8;
        assert!(state.unread.iter().enumerate().all(counts_up));
        match input.byte() % 16 {
            0..=6 => {
                let header = input.header(&state);
                let segment = Segment {
                    payload: &stream(header.sequence, input.len()),
                    header,
                    has_unknown_option: input.byte() == 255,
                    waited: 0,
                };
                engine.on_segment(&segment, now);
            }
            7 | 8 => {
                let mut end = (state.send_unacknowledged).wrapping_add(state.outgoing.len() as u32);
                let mut len = 0;
                for room in engine.send_space(input.len()) {
                    room.copy_from_slice(&stream(end, room.len()));
                    (end, len) = (end.wrapping_add(room.len() as u32), len + room.len());
                }
                engine.commit(len, input.flag(), now);
            }
            9 => engine.consume(input.number() as usize),
            10 => now = now.wrapping_add(input.number()),
            11 | 12 => {
                now = engine.next_timeout().unwrap_or(now);
                engine.on_timeout(now);
            }
            13 => engine.set_options(Options {
                no_delay: input.flag(),
                cork: input.flag(),
            }),
            14 => engine.acknowledge_now(),
            _ => {
                let last = engine.into_snapshot(now);
                assert!(last.outgoing == state.outgoing && last.unread == state.unread);
                engine = Engine::new(terms, last, Options::default(), now);
            }
        }
        if input.byte() < 200 {
            transmit_all(&mut engine, now);
        }
    }
}

fn transmit_all(engine: &mut Engine, now: Micros) {
    let most_bare_acks = usize::from(u8::MAX);
    for _ in 0..engine.outgoing_len() + most_bare_acks + 3 {
        let Some(transmit) = engine.poll_transmit(now) else {
            assert!(!engine.wants_to_transmit());
            return;
        };
        let expected = stream(transmit.header.sequence, transmit.payload_len());
        assert_eq!(transmit.payload.concat(), expected);
    }
    panic!("it sends without end");
}
