//! The timestamps that a program has asked of a connection, in step with its engine.

use super::arrival::{ArrivalLog, Arrived, Stamp};
use super::departure::{DepartureLog, Milestones, SendStamp};
use crate::proto::tcp::{Engine, SegmentTemplate, Transmit};

#[derive(Default)]
pub(super) struct StampLogs {
    arrivals: Option<Box<ArrivalLog>>,
    departures: Option<Box<DepartureLog>>,
}

impl StampLogs {
    pub fn log_arrivals(&mut self) {
        self.arrivals = Some(Box::new(ArrivalLog::new()));
    }

    pub fn log_departures(&mut self, wanted: Milestones) {
        self.departures = Some(Box::new(DepartureLog::new(wanted)));
    }

    pub fn has_departures(&self) -> bool {
        self.departures.is_some()
    }

    pub fn time_of_read(&mut self, engine: &Engine, peeked: usize) -> Option<Arrived> {
        let (received, unread) = (engine.totals().bytes_received, engine.unread_len() as u64);
        let (read, unlogged) = (
            received.saturating_sub(unread),
            unread.saturating_sub(received),
        );
        let end = (read + peeked as u64).saturating_sub(unlogged);
        Some(self.arrivals.as_mut()?.time_of(read, end))
    }

    /// The engine has taken a segment.
    #[inline(always)]
    pub fn note_arrival(&mut self, engine: &Engine, stamp: Stamp) {
        if let Some(log) = &mut self.arrivals {
            log.note(engine.totals().bytes_received, stamp);
        }
        if let Some(log) = &mut self.departures {
            log.note_acknowledgement(engine.standing().send_unacknowledged, stamp);
        }
    }

    /// The engine has taken the send with this id.
    #[inline(always)]
    pub fn note_write(&mut self, engine: &Engine, id: u32) {
        if let Some(log) = &mut self.departures {
            let start = engine.standing().send_unacknowledged;
            log.note_write(start.wrapping_add(engine.outgoing_len() as u32), id);
        }
    }

    /// A segment that ends there has been queued for the NIC.
    #[inline(always)]
    pub fn note_segment(&mut self, template: &SegmentTemplate, segment: &Transmit<'_>, end: u32) {
        if let Some(log) = &mut self.departures
            && segment.payload_len() > 0
        {
            log.note_segment(end, || frame_of(template, segment));
        }
    }

    /// Whether the socket has to be told of new stamps.
    #[inline(always)]
    pub fn take_news(&mut self) -> bool {
        self.departures.as_mut().is_some_and(|log| log.take_news())
    }

    pub fn note_told(&mut self) {
        self.departures.iter_mut().for_each(|log| log.note_told());
    }

    pub fn fetch(&mut self) -> Vec<SendStamp> {
        (self.departures.as_mut()).map_or_else(Vec::new, |log| log.fetch())
    }
}

#[cold]
fn frame_of(template: &SegmentTemplate, segment: &Transmit<'_>) -> Box<[u8]> {
    let mut frame = vec![0; template.frame_len(segment)];
    template.clone().write(segment, &mut frame, false);
    frame.into()
}
