//! How a socket is being used, which decides how best to wait for it.

use std::sync::Arc;
use std::time::Duration;

use super::link::Link;
use super::state::{Direction, Socket};
use crate::ring::Channel;
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;

#[derive(Default)]
pub struct Rhythm {
    last_sender: Option<usize>,
    /// Since the last send or wait.
    receives: u8,
    /// The receive that is under way has had its chance to linger.
    pub has_lingered: bool,
}

impl Rhythm {
    #[inline]
    pub fn note_call(&mut self, guard: &HookGuard, direction: Direction) {
        match direction {
            Direction::Send => (self.last_sender, self.receives) = (Some(guard.thread()), 0),
            Direction::Receive => self.receives = self.receives.saturating_add(1),
        }
    }

    /// Whether another thread was the last to send, since this was last asked.
    #[inline]
    pub fn has_other_sender(&mut self, guard: &HookGuard) -> bool {
        (self.last_sender.take()).is_some_and(|sender| sender != guard.thread())
    }

    #[inline]
    pub fn take_receives(&mut self) -> u8 {
        std::mem::take(&mut self.receives)
    }
}

impl Socket {
    /// The link that a receive can nap on: nothing is expected of its kernel socket. That is looked
    /// at once in a `gap`, since a run of naps never would.
    #[inline]
    pub fn napping_link(&mut self, gap: Duration) -> Option<Arc<Link<Channel>>> {
        if self.borrow()?.kernel_checked + gap < Moment::of_last_tick() {
            self.check_kernel();
        }
        let borrow = self.borrow().filter(|borrow| borrow.receives_steadily())?;
        Some(Arc::clone(&borrow.link))
    }

    /// The channel that it reads from, if there is just one and its partner is on this host.
    #[inline]
    pub fn sole_local_channel(&self) -> Option<&Channel> {
        match self.link() {
            Some(link) => Some(&link.channel).filter(|channel| channel.remote().is_none()),
            None => self.sole_feed()?.channel(),
        }
    }
}
