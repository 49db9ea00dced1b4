//! Ending a connection that the kernel cannot take back.
//!
//! The engine knows nothing of FINs. Ours is one more byte in its send buffer, so that it is
//! retransmitted and acknowledged like any other, and becomes a flag on its way out. The peer's
//! is taken out of the numbers that the engine sees.

use super::{Engine, Flags, Micros, Options, Segment, StopCause, Transmit, Verdict};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Fin {
    #[default]
    Unwanted,
    AwaitingRoom,
    /// The sequence number after it.
    Queued(u32),
}

/// How far the peer has ended the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PeerEnd {
    #[default]
    Open,
    Finished,
    Reset,
    /// It has sent urgent data, which only the kernel could deliver.
    Unserved,
}

/// Every segment of its engine has to pass through it.
#[derive(Debug, Default)]
pub struct Closer {
    fin: Fin,
    peer: PeerEnd,
    has_news: bool,
}

impl Closer {
    pub fn peer(&self) -> PeerEnd {
        self.peer
    }

    /// Whether the engine's state is no longer one that the kernel could go on from.
    pub fn has_begun(&self) -> bool {
        self.fin != Fin::Unwanted || self.peer != PeerEnd::Open
    }

    /// Whether [`Self::peer`] has changed since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Has a FIN follow the bytes that are written. No more may be.
    pub fn finish(&mut self, engine: &mut Engine, now: Micros) {
        if self.fin == Fin::Unwanted {
            self.fin = Fin::AwaitingRoom;
            engine.set_options(Options {
                no_delay: true,
                cork: false,
            });
            self.queue_fin(engine, now);
        }
    }

    /// Whether the peer has acknowledged our FIN.
    pub fn is_delivered(&self, engine: &Engine) -> bool {
        matches!(self.fin, Fin::Queued(_)) && engine.outgoing_len() == 0
    }

    fn queue_fin(&mut self, engine: &mut Engine, now: Micros) {
        if self.fin == Fin::AwaitingRoom && engine.send_space(1).iter().any(|it| !it.is_empty()) {
            engine.commit(1, false, now);
            let start = engine.standing().send_unacknowledged;
            self.fin = Fin::Queued(start.wrapping_add(engine.outgoing_len() as u32));
        }
    }

    /// Says whether the segment was acceptable.
    pub fn on_segment(&mut self, engine: &mut Engine, segment: &Segment<'_>, now: Micros) -> bool {
        let mut plain = Segment {
            has_unknown_option: false,
            ..segment.clone()
        };
        plain.header.flags.0 &= !(Flags::ECE | Flags::CWR).0;
        let next = engine.standing().receive_next;
        match self.peer {
            PeerEnd::Reset | PeerEnd::Unserved => return false,
            PeerEnd::Finished if plain.header.sequence == next.wrapping_add(1) => {
                (plain.header.sequence, plain.payload) = (next, &[]);
            }
            PeerEnd::Finished => plain.payload = until(next, plain.header.sequence, plain.payload),
            PeerEnd::Open => {}
        }
        let verdict = engine.on_segment(&plain, now);
        if verdict == Verdict::ForKernel {
            let peer = match engine.stop_cause() {
                Some(StopCause::Closing) => PeerEnd::Finished,
                Some(StopCause::Reset) => PeerEnd::Reset,
                _ => PeerEnd::Unserved,
            };
            self.has_news |= std::mem::replace(&mut self.peer, peer) != peer;
            if peer == PeerEnd::Finished {
                engine.demand_ack();
            }
        }
        self.queue_fin(engine, now);
        verdict != Verdict::Dropped
    }

    /// Turns a segment of the engine's into what the peer has to get.
    pub fn amend(&self, segment: &mut Transmit<'_>) {
        let len = segment.payload_len() as u32;
        let Transmit { header, payload } = segment;
        if self.peer == PeerEnd::Finished {
            header.acknowledgement = header.acknowledgement.wrapping_add(1);
        }
        if self.fin == Fin::Queued(header.sequence.wrapping_add(len))
            && let Some(last) = payload.iter_mut().rfind(|part| !part.is_empty())
        {
            *last = &last[..last.len() - 1];
            header.flags = header.flags | Flags::FIN;
        }
    }
}

/// The part of a payload at `start` that comes before `end`.
fn until(end: u32, start: u32, payload: &[u8]) -> &[u8] {
    let room = (end.wrapping_sub(start) as i32).max(0) as usize;
    &payload[..room.min(payload.len())]
}
