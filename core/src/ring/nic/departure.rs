//! The times at which sends have left and have been acknowledged, for SO_TIMESTAMPING.

use std::collections::VecDeque;

use super::arrival::{ArrivalClock, Stamp};
use crate::sys::clock;

/// Further sends are merged with the last, as Linux merges those of one segment.
const MOST_AWAITED: usize = 4096;

/// With the values of `ee_info`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    Sent = 0,
    Scheduled = 1,
    Acknowledged = 2,
}

pub struct SendStamp {
    pub milestone: Milestone,
    pub id: u32,
    /// In nanoseconds since the epoch.
    pub time: u64,
    /// Empty unless frames are wanted.
    pub frame: Box<[u8]>,
}

/// The stamps that a socket wants.
#[derive(Clone, Copy)]
pub struct Milestones {
    pub scheduled: bool,
    pub sent: bool,
    pub acknowledged: bool,
    pub with_frames: bool,
}

impl Milestones {
    /// Those of a frame that is being queued for the NIC.
    pub fn of_frame(self, id: u32, frame: Box<[u8]>) -> impl Iterator<Item = SendStamp> {
        let time = clock::since_epoch();
        let all = [
            (self.scheduled, Milestone::Scheduled),
            (self.sent, Milestone::Sent),
        ];
        (all.into_iter().filter(|(is_wanted, _)| *is_wanted)).map(move |(_, milestone)| SendStamp {
            milestone,
            id,
            time,
            frame: frame.clone(),
        })
    }
}

/// A send, by the sequence number that follows its last byte.
#[derive(Clone, Copy)]
struct Awaited {
    end: u32,
    id: u32,
}

fn take_before(sends: &mut VecDeque<Awaited>, sequence: u32) -> Option<Awaited> {
    let is_before = sequence.wrapping_sub(sends.front()?.end) as i32 >= 0;
    is_before.then(|| sends.pop_front())?
}

/// A connection's sends that have a stamp to come, and the stamps that its socket has yet to fetch.
pub(super) struct DepartureLog {
    wanted: Milestones,
    clock: ArrivalClock,
    unsent: VecDeque<Awaited>,
    unacknowledged: VecDeque<Awaited>,
    stamps: Vec<SendStamp>,
    is_telling: bool,
}

impl DepartureLog {
    pub fn new(wanted: Milestones) -> Self {
        Self {
            wanted,
            clock: ArrivalClock::default(),
            unsent: VecDeque::new(),
            unacknowledged: VecDeque::new(),
            stamps: Vec::new(),
            is_telling: false,
        }
    }

    pub fn note_write(&mut self, end: u32, id: u32) {
        self.unsent.truncate(MOST_AWAITED - 1);
        self.unsent.push_back(Awaited { end, id });
    }

    pub fn note_segment(&mut self, end: u32, mut frame: impl FnMut() -> Box<[u8]>) {
        while let Some(send) = take_before(&mut self.unsent, end) {
            let frame = self.wanted.with_frames.then(&mut frame);
            (self.stamps).extend(self.wanted.of_frame(send.id, frame.unwrap_or_default()));
            if self.wanted.acknowledged {
                self.unacknowledged.truncate(MOST_AWAITED - 1);
                self.unacknowledged.push_back(send);
            }
        }
    }

    pub fn note_acknowledgement(&mut self, end: u32, arrival: Stamp) {
        while let Some(send) = take_before(&mut self.unacknowledged, end) {
            self.stamps.push(SendStamp {
                milestone: Milestone::Acknowledged,
                id: send.id,
                time: self.clock.time_of(arrival),
                frame: Box::default(),
            });
        }
    }

    /// Says once for each [`Self::note_told`] that [`Self::fetch`] has something.
    pub fn take_news(&mut self) -> bool {
        !self.stamps.is_empty() && !std::mem::replace(&mut self.is_telling, true)
    }

    pub fn note_told(&mut self) {
        self.is_telling = false;
    }

    pub fn fetch(&mut self) -> Vec<SendStamp> {
        std::mem::take(&mut self.stamps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_is_stamped_with_its_last_byte_across_the_wrap() {
        let mut log = DepartureLog::new(Milestones {
            scheduled: false,
            sent: true,
            acknowledged: true,
            with_frames: false,
        });
        let fetch = |log: &mut DepartureLog| {
            Vec::from_iter(log.fetch().iter().map(|stamp| (stamp.milestone, stamp.id)))
        };
        log.note_write(u32::MAX - 9, 1);
        log.note_write(10, 2);
        log.note_segment(9, Box::default);
        assert_eq!([log.take_news(), log.take_news()], [true, false]);
        assert_eq!(fetch(&mut log), [(Milestone::Sent, 1)]);
        // The second is a retransmission.
        (0..2).for_each(|_| log.note_segment(10, Box::default));
        log.note_acknowledgement(9, Stamp::default());
        assert_eq!(
            fetch(&mut log),
            [(Milestone::Sent, 2), (Milestone::Acknowledged, 1)]
        );
    }
}
