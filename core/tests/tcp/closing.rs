//! Ending a connection without the kernel.

use sockaccel_core::proto::tcp::{
    Closer, Engine, Flags, Header, Micros, Options, PeerEnd, Segment, Terms,
};

use crate::script::TERMS;
use crate::simulation::opened;

/// Both streams start here, so that their numbers wrap.
const ORIGIN: u32 = u32::MAX - 3;

struct End(Engine, Closer, Micros);

impl End {
    fn new(send_buffer: usize) -> Self {
        let terms = Terms {
            send_buffer,
            ..TERMS
        };
        let snapshot = opened([ORIGIN; 2], [60_000; 2]);
        let engine = Engine::new(terms, snapshot, Options::default(), 0);
        Self(engine, Closer::default(), 0)
    }

    fn write_and_finish(&mut self, len: usize) {
        self.0.send_space(len);
        self.0.commit(len, false, self.2);
        self.1.finish(&mut self.0, self.2);
    }

    fn take(&mut self, [sequence, ack]: [u32; 2], flags: Flags, payload: &[u8]) {
        let segment = Segment {
            header: Header {
                sequence: ORIGIN.wrapping_add(sequence),
                acknowledgement: ORIGIN.wrapping_add(ack),
                flags: flags | Flags::ACK,
                window: 60_000,
                ..Header::default()
            },
            payload,
            ..Segment::default()
        };
        self.1.on_segment(&mut self.0, &segment, self.2);
    }

    /// Each one's number, length, FIN and acknowledgement.
    fn sent(&mut self) -> Vec<(u32, usize, bool, u32)> {
        let mut all = Vec::new();
        while let Some(mut segment) = self.0.poll_transmit(self.2) {
            self.1.amend(&mut segment);
            let header = &segment.header;
            let [at, ack] =
                [header.sequence, header.acknowledgement].map(|it| it.wrapping_sub(ORIGIN));
            all.push((
                at,
                segment.payload_len(),
                header.flags.has_any(Flags::FIN),
                ack,
            ));
        }
        all
    }
}

#[test]
fn a_lost_fin_is_sent_again_until_it_is_acknowledged() {
    let mut end = End::new(100);
    end.write_and_finish(5);
    assert_eq!(end.sent(), [(0, 5, true, 0)]);
    end.take([0, 5], Flags::ACK, b"");
    assert!(!end.1.is_delivered(&end.0));
    end.2 = end.0.next_timeout().unwrap();
    end.0.on_timeout(end.2);
    assert_eq!(end.sent(), [(5, 0, true, 0)]);
    end.take([0, 6], Flags::ACK, b"");
    assert!(end.1.is_delivered(&end.0));
}

#[test]
fn a_fin_waits_for_room_in_a_full_buffer() {
    let mut end = End::new(10);
    end.write_and_finish(10);
    assert_eq!(end.sent(), [(0, 10, false, 0)]);
    end.take([0, 10], Flags::ACK, b"");
    assert!(!end.1.is_delivered(&end.0));
    assert_eq!(end.sent(), [(10, 0, true, 0)]);
}

#[test]
fn the_peers_fin_is_acknowledged_each_time_and_nothing_follows_it() {
    let mut end = End::new(100);
    for is_first in [true, false] {
        end.take([0, 0], Flags::FIN, b"last");
        assert_eq!(end.sent(), [(0, 0, false, 5)]);
        assert_eq!(
            (end.1.peer(), end.1.take_news()),
            (PeerEnd::Finished, is_first)
        );
    }
    for sequence in [2, 4, 5, 6] {
        end.take([sequence, 0], Flags::ACK, b"more");
    }
    assert_eq!(end.0.unread().concat(), b"last");
    assert_eq!(end.sent(), [(0, 0, false, 5)]);
    end.write_and_finish(3);
    assert_eq!(end.sent(), [(0, 3, true, 5)]);
    end.take([5, 4], Flags::ACK, b"");
    assert!(end.1.is_delivered(&end.0));
    end.take([5, 4], Flags::RST, b"");
    assert_eq!(end.1.peer(), PeerEnd::Reset);
}
