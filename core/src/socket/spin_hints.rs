//! How a socket is being used, which decides how best to wait for it.

use crate::fd::Direction;
use crate::sys::hook_guard::HookGuard;
use crate::wait::thread_state::ThreadWaitState;

#[derive(Default)]
pub struct SpinHints {
    last_sender: Option<usize>,
    /// Since the last send or wait.
    receives: u8,
    /// The receive that is under way has had its locked spin.
    pub has_spun: bool,
}

impl SpinHints {
    #[inline]
    pub fn note_call(&mut self, guard: &HookGuard, direction: Direction) {
        match direction {
            Direction::Send => {
                (self.last_sender, self.receives) = (Some(guard.thread()), 0);
                ThreadWaitState::of(guard).budget.note_send();
            }
            Direction::Receive => self.receives = self.receives.saturating_add(1),
        }
    }

    /// The receives in a row that led up to this wait. Gives `None` if another thread was the last
    /// to send, whose next send would have to wait for a spinner's lock.
    #[inline]
    pub fn begin_wait(&mut self, guard: &HookGuard) -> Option<u8> {
        let receives = std::mem::take(&mut self.receives);
        let sender = self.last_sender.take();
        let is_ours = sender.is_none_or(|sender| sender == guard.thread());
        is_ours.then_some(receives)
    }
}
