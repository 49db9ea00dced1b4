//! This process's standing with a socket that a fork may have shared.

use std::time::Duration;

use super::terms::HAND_OVER_LIMIT;
use crate::sys::clock::Moment;

/// A driver that is running gives a flow back well within this time.
const PATIENCE: Duration = Duration::from_millis(20);

/// Holding a copy counts for nothing. A flow is borrowed only while its socket has one user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Holding {
    /// No fork has happened since the socket was made.
    Alone,
    /// This process has not used it since a fork.
    Idle,
    /// It is about to, once another process that drives the flow has given it back.
    Joining {
        until: Moment,
    },
    User,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinStep {
    /// Ask the driver to give the flow back, and look again after this long.
    Wait(Duration),
    Joined,
    /// The driver still has bytes that this process would miss.
    Reset,
}

impl Holding {
    #[inline]
    pub fn is_shared(self) -> bool {
        !matches!(self, Self::Alone)
    }

    /// Whether calls may go ahead.
    #[inline]
    pub fn has_joined(self) -> bool {
        matches!(self, Self::Alone | Self::User)
    }

    /// Whether this process has to hold the user's lock.
    pub fn is_user(self) -> bool {
        matches!(self, Self::Joining { .. } | Self::User)
    }

    /// In the parent. The child is [`Self::Idle`].
    pub fn on_fork(&mut self, is_in_use: bool) {
        if *self == Self::Alone {
            *self = if is_in_use { Self::User } else { Self::Idle };
        }
    }

    /// Whether the driver is taken to be stopped, so that this process has to end the borrow.
    pub fn has_lost_patience(self, now: Moment) -> bool {
        matches!(self, Self::Joining { until } if until - now <= HAND_OVER_LIMIT - PATIENCE)
    }

    /// A step of the first use. The user's lock is taken before the driver's is looked for.
    pub fn join(&mut self, has_other_driver: bool, now: Moment) -> JoinStep {
        let until = match *self {
            Self::Joining { until } => until,
            _ => now + HAND_OVER_LIMIT,
        };
        let waited = HAND_OVER_LIMIT.saturating_sub(until - now);
        if has_other_driver && now < until {
            *self = Self::Joining { until };
            return JoinStep::Wait(Duration::from_millis(5).min(waited / 4));
        }
        *self = Self::User;
        match has_other_driver {
            true => JoinStep::Reset,
            false => JoinStep::Joined,
        }
    }
}
