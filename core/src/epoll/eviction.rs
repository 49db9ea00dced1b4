//! Bringing threads out of the kernel's epoll_wait, where they would miss a member's events.

use std::os::fd::RawFd;
use std::time::Duration;

use super::token::Token;
use crate::fd::KernelCalls;
use crate::shm::Doorbell;
use crate::sys::clock::Moment;
use crate::sys::poll::{self, WRITABLE};

/// A thread that was counted as being in the kernel for longer has left by a jump.
const LONGEST_EVICTION: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Eviction {
    /// Threads that sleep in the kernel's epoll_wait, which they may while there is no member.
    pub in_kernel: KernelCalls,
    since: Option<Moment>,
}

impl Eviction {
    /// Says whether all are out.
    pub fn begin(&mut self, set: RawFd) -> bool {
        if !self.in_kernel.is_empty() && self.since.is_none() {
            self.since = Some(Moment::now());
            control_evictor(set, libc::EPOLL_CTL_ADD);
        }
        self.in_kernel.is_empty()
    }

    pub fn is_under_way(&self) -> bool {
        self.since.is_some()
    }

    pub fn end_if_over(&mut self, set: RawFd) {
        let is_over =
            |since: &mut Moment| self.in_kernel.is_empty() || since.elapsed() > LONGEST_EVICTION;
        if self.since.take_if(is_over).is_some() {
            self.in_kernel = KernelCalls::default();
            control_evictor(set, libc::EPOLL_CTL_DEL);
        }
    }
}

/// The evictor is always ready, so it brings every thread out of the kernel's epoll_wait.
fn control_evictor(set: RawFd, operation: i32) {
    if let Ok(writable) = Doorbell::always_writable() {
        let event = Token::EVICTOR.event(WRITABLE);
        let _ = poll::epoll_control(set, operation, writable.number(), event);
    }
}
