//! The kernel admits, and a ring only continues: what has to be shown before a flow is borrowed.

use std::time::Duration;

use crate::sys::clock::Moment;

/// A sender that gets no ACKs has stopped sending new bytes by then, beyond its round trips.
const LONGEST_BLIND_RUN: Duration = Duration::from_secs(1);

/// What a process knows of the host's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    /// There are none, and it would be told of one.
    Open,
    /// There may be some, and it is told of each change.
    Filtered,
    /// It is told nothing, so a finding soon lapses.
    Unseen,
}

/// The kernel socket's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Carried {
    pub written: u64,
    pub acknowledged: u64,
    pub received: u64,
    /// The peer could send no more than this without an ACK.
    pub window: u64,
    pub rtt: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    /// The peer may be dead, which the kernel's timers find out only if it keeps the connection.
    Silence,
    /// A rule may have changed.
    Rules,
    /// Retransmissions went unanswered.
    Path,
}

/// Whether the kernel has carried a connection since that was in doubt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Proof {
    /// Only the handshake has shown it, at some time.
    #[default]
    Assumed,
    Doubted(Doubt),
    Watched {
        doubt: Doubt,
        start: Carried,
        /// When bytes were first found to have arrived.
        first_arrival: Option<Moment>,
        /// How many had by the end of the longest blind run.
        received_blindly: Option<u64>,
    },
    Shown,
}

impl Proof {
    pub fn doubt(self) -> Option<Doubt> {
        match self {
            Self::Doubted(doubt) | Self::Watched { doubt, .. } => Some(doubt),
            Self::Assumed | Self::Shown => None,
        }
    }

    /// Nothing that has been seen so far counts.
    pub fn call_in_doubt(&mut self, doubt: Doubt) {
        *self = Self::Doubted(self.doubt().map_or(doubt, |older| older.max(doubt)));
    }

    /// Takes the latest counts of a connection that is in doubt, and says whether they end that.
    pub fn look(&mut self, counts: Carried, now: Moment) -> bool {
        match self {
            Self::Assumed | Self::Shown => return true,
            &mut Self::Doubted(doubt) => {
                *self = Self::Watched {
                    doubt,
                    start: counts,
                    first_arrival: None,
                    received_blindly: None,
                };
            }
            Self::Watched {
                doubt,
                start,
                first_arrival,
                received_blindly,
            } => {
                let arrived = counts.received.wrapping_sub(start.received);
                if counts.acknowledged > start.written
                    || *doubt == Doubt::Silence && arrived > 0
                    || arrived > start.window
                    || received_blindly.is_some_and(|blindly| arrived > blindly)
                {
                    *self = Self::Shown;
                } else if arrived > 0
                    && now > *first_arrival.get_or_insert(now) + LONGEST_BLIND_RUN + 4 * counts.rtt
                {
                    received_blindly.get_or_insert(arrived);
                }
            }
        }
        *self == Self::Shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is milliseconds, bytes acknowledged and bytes received. 100 had been written.
    fn is_shown(doubt: Doubt, looks: &[(u64, u64, u64)]) -> bool {
        let mut proof = Proof::Doubted(doubt);
        let mut look = |&(time, acknowledged, received)| {
            let counts = Carried {
                written: 100,
                acknowledged,
                received,
                window: 5000,
                rtt: Duration::ZERO,
            };
            proof.look(counts, Moment::default() + Duration::from_millis(time))
        };
        [(0, 50, 0)].iter().chain(looks).any(&mut look)
    }

    #[test]
    fn only_a_round_trip_that_began_after_the_doubt_ends_it() {
        assert!(!is_shown(Doubt::Rules, &[(1, 100, 0), (9000, 100, 0)]));
        assert!(is_shown(Doubt::Rules, &[(1, 101, 0)]));
    }

    #[test]
    fn a_feed_shows_that_our_acks_pass_by_outlasting_a_window_or_a_timeout() {
        assert!(is_shown(Doubt::Path, &[(1, 50, 5001)]));
        let stalled = [
            (1, 50, 10),
            (900, 50, 900),
            (1100, 50, 950),
            (9000, 50, 950),
        ];
        assert!(!is_shown(Doubt::Path, &stalled));
        assert!(is_shown(
            Doubt::Path,
            &[(1, 50, 10), (1100, 50, 950), (1101, 50, 951)]
        ));
    }

    #[test]
    fn any_arrival_ends_a_silence_but_no_graver_doubt() {
        assert!(is_shown(Doubt::Silence, &[(1, 50, 1)]));
        let mut proof = Proof::Doubted(Doubt::Path);
        proof.call_in_doubt(Doubt::Silence);
        assert_eq!(proof.doubt(), Some(Doubt::Path));
    }
}
