//! Bytes that lie unread on a ring, as they would if the program waited or read where no hook is.
//!
//! Nothing tells that from a program that is just busy elsewhere. So both have the flow given back,
//! and the pause before the next borrow grows fast unless the borrows in between were of use.

use std::time::Duration;

use crate::sys::clock::Moment;

/// In calls, after the first give-back in a row and as a factor after each further one.
const FIRST_PAUSE: u32 = 64;
const GROWTH: u32 = 128;
/// A borrow that was read from at this many looks has been of use.
const LOOKS_OF_USE: u8 = 8;
/// A look that is late may follow a pause of the whole process, as under a CPU quota. The program
/// then has until the next.
const FEWEST_LOOKS: u8 = 3;
/// How many times longer a flow may wait its turn in an event loop that is serving others.
const QUEUEING: u32 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    /// Bytes that have ever been read from this ring, in any unit.
    pub consumed: u64,
    pub has_unread: bool,
    /// A thread sleeps in a wait of ours for them.
    pub is_awaited: bool,
    /// Our epoll_wait reports it, and the program has just read from other flows.
    pub is_queueing: bool,
    /// Our epoll_wait is slept in, after an edge for them.
    pub has_had_edge: bool,
    /// It is eager, and we have seen the program wait for its input.
    pub is_eagerly_read: bool,
    /// The flow has been given back already.
    pub is_left_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// Nothing has come or gone since the last look.
    Quiet,
    Read,
    Waiting,
    /// Give the flow back, and borrow it no sooner than after this many calls.
    Neglected(u32),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Neglect {
    consumed: u64,
    /// With the number of looks that have found it so.
    since: Option<(Moment, u8)>,
    /// Some of the backlog may have been there at the last read.
    was_left: bool,
    useful_looks: u8,
    pause: u32,
}

impl Neglect {
    pub fn has_happened(&self) -> bool {
        self.pause > 0
    }

    pub fn look(&mut self, backlog: Backlog, limit: Duration, now: Moment) -> Attention {
        let was_read = std::mem::replace(&mut self.consumed, backlog.consumed) != backlog.consumed;
        self.useful_looks = self.useful_looks.saturating_add(was_read.into());
        self.since
            .take_if(|_| was_read || !backlog.has_unread || backlog.is_awaited);
        self.was_left = backlog.has_unread && (was_read || self.was_left);
        // The give-back would be a second edge, for a program that reads through us and has stopped.
        let can_wait =
            backlog.is_queueing || backlog.has_had_edge && self.was_left || backlog.is_eagerly_read;
        let limit = limit * if can_wait { QUEUEING } else { 1 };
        if backlog.has_unread && self.count_look(limit, now) {
            self.pause = match std::mem::take(&mut self.useful_looks) {
                LOOKS_OF_USE.. => FIRST_PAUSE,
                _ if backlog.is_left_over => self.pause,
                _ => FIRST_PAUSE.max(self.pause.saturating_mul(GROWTH)),
            };
            self.since = None;
            return Attention::Neglected(self.pause);
        }
        match (was_read, backlog.has_unread) {
            (true, _) => Attention::Read,
            (false, true) => Attention::Waiting,
            (false, false) => Attention::Quiet,
        }
    }

    fn count_look(&mut self, limit: Duration, now: Moment) -> bool {
        let (since, looks) = self.since.get_or_insert((now, 0));
        *looks = looks.saturating_add(1);
        *looks >= FEWEST_LOOKS && now - *since >= limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_millis(30);

    /// Looks every 15 ms until the flow is given back, and gives the time taken and the pause.
    fn heal(neglect: &mut Neglect, backlog: Backlog) -> Option<(u64, u32)> {
        let backlog = Backlog {
            consumed: neglect.consumed,
            has_unread: true,
            ..backlog
        };
        (0..1000).step_by(15).find_map(|time| {
            let now = Moment::default() + Duration::from_millis(time);
            match neglect.look(backlog, LIMIT, now) {
                Attention::Neglected(pause) => Some((time, pause)),
                _ => None,
            }
        })
    }

    #[test]
    fn the_pause_grows_unless_a_borrow_was_of_use() {
        let (mut neglect, unread) = (Neglect::default(), Backlog::default());
        for pause in [64, 8192, 1 << 20, 1 << 27, u32::MAX, u32::MAX] {
            assert_eq!(heal(&mut neglect, unread), Some((30, pause)));
        }
        for consumed in 1..=8 {
            let backlog = Backlog { consumed, ..unread };
            assert_eq!(
                neglect.look(backlog, LIMIT, Moment::default()),
                Attention::Read
            );
        }
        assert_eq!(heal(&mut neglect, unread), Some((30, 64)));
    }

    #[test]
    fn a_program_that_was_paused_with_us_gets_another_look() {
        let (mut neglect, mut backlog) = (Neglect::default(), Backlog::default());
        backlog.has_unread = true;
        let seen = [0, 90, 105].map(|time| {
            neglect.look(
                backlog,
                LIMIT,
                Moment::default() + Duration::from_millis(time),
            )
        });
        assert_eq!(
            seen,
            [
                Attention::Waiting,
                Attention::Waiting,
                Attention::Neglected(64)
            ]
        );
    }

    #[test]
    fn an_edge_puts_it_off_only_for_a_reader_that_has_left_bytes() {
        let backlog = Backlog {
            has_had_edge: true,
            has_unread: true,
            ..Backlog::default()
        };
        let mut neglect = Neglect::default();
        assert_eq!(heal(&mut neglect, backlog), Some((30, 64)));
        neglect.look(
            Backlog {
                consumed: 1,
                ..backlog
            },
            LIMIT,
            Moment::default(),
        );
        assert_eq!(heal(&mut neglect, backlog), Some((480, 8192)));
    }

    #[test]
    fn an_eager_reader_may_stall_and_leftovers_add_no_pause() {
        let (mut neglect, mut backlog) = (Neglect::default(), Backlog::default());
        backlog.is_eagerly_read = true;
        assert_eq!(heal(&mut neglect, backlog), Some((480, 64)));
        (backlog.is_eagerly_read, backlog.is_left_over) = (false, true);
        assert_eq!(heal(&mut neglect, backlog), Some((30, 64)));
    }

    #[test]
    fn a_wait_of_ours_or_a_busy_event_loop_puts_it_off() {
        let after = |is_awaited, is_queueing| {
            let backlog = Backlog {
                is_awaited,
                is_queueing,
                ..Backlog::default()
            };
            heal(&mut Neglect::default(), backlog)
        };
        assert_eq!(after(true, false), None);
        assert_eq!(after(false, true), Some((480, 64)));
    }
}
