//! The checks of a segment that header prediction did not expect (RFC 9293, 7323 and 5961).

use super::receiver::Receiver;
use super::sender::Sender;
use super::sequence::{Position, SeqRange, distance};
use super::timestamps::TimestampClock;
use super::{Flags, Segment, StopCause};

pub(super) enum Finding {
    Acceptable,
    Ignored,
    /// Answered with an ACK, though not often: the segment may be forged, or part of a loop.
    Challenged,
    /// Data that is old or beyond the window, which always gets an ACK.
    Misplaced,
    Rare(StopCause),
}

/// A segment, with its numbers widened.
pub(super) struct Arrival<'a> {
    pub segment: &'a Segment<'a>,
    pub span: SeqRange,
    pub ack: Position,
}

impl Arrival<'_> {
    #[inline(always)]
    pub fn is_predicted(
        &self,
        sender: &Sender,
        receiver: &Receiver,
        clock: &TimestampClock,
    ) -> bool {
        let (header, sent) = (&self.segment.header, sender.sent());
        header.flags | Flags::PSH == Flags::ACK | Flags::PSH
            && !self.segment.has_unknown_option
            && receiver.is_next_and_fits(&self.span)
            && (sent.start..=sent.end).contains(&self.ack)
            && !clock.is_stale(header)
    }

    pub fn screen(
        &self,
        sender: &Sender,
        receiver: &Receiver,
        clock: &TimestampClock,
        has_fin_arrived: bool,
    ) -> Finding {
        let (header, span) = (&self.segment.header, &self.span);
        let has = |flags| header.flags.has_any(flags);
        let (next, sent) = (receiver.stream.next(), sender.sent());
        let is_in_window = span.end >= receiver.acknowledged && span.start <= receiver.window_end;
        if has(Flags::RST) {
            return match span.start - next {
                0 => Finding::Rare(StopCause::Reset),
                1 if has_fin_arrived => Finding::Rare(StopCause::Reset),
                _ if is_in_window => Finding::Challenged,
                _ => Finding::Ignored,
            };
        }
        if has(Flags::SYN) {
            Finding::Challenged
        } else if !has(Flags::ACK) {
            Finding::Ignored
        } else if !is_in_window || clock.is_stale(header) {
            if span.is_empty() {
                Finding::Challenged
            } else {
                Finding::Misplaced
            }
        } else if self.ack > sent.end || distance(self.ack, sent.start) > sender.largest_window {
            Finding::Challenged
        } else if has(Flags::URG) {
            Finding::Rare(StopCause::Urgent)
        } else if has(Flags::ECE | Flags::CWR) {
            Finding::Rare(StopCause::Ecn)
        } else if self.segment.has_unknown_option {
            Finding::Rare(StopCause::UnknownOption)
        } else {
            Finding::Acceptable
        }
    }
}
