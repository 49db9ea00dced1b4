//! The calls in which threads use a socket or an epoll set through the kernel alone.

use smallvec::SmallVec;

use super::direction::Direction;
use crate::sys::signal::Caller;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KernelCall {
    caller: Caller,
    /// None for a poll that is not for input, which only keeps the flow off NIC rings.
    pub direction: Option<Direction>,
}

#[derive(Default)]
pub struct KernelCalls(SmallVec<[KernelCall; 2]>);

impl KernelCalls {
    /// Also forgets this thread's calls that will never end, because a handler jumped out of them.
    #[inline(always)]
    pub fn begin(&mut self, direction: Option<Direction>) -> KernelCall {
        if !self.is_empty() {
            self.forget_abandoned();
        }
        let caller = Caller::current();
        let call = KernelCall { caller, direction };
        self.0.push(call);
        call
    }

    #[inline(never)]
    pub fn forget_abandoned(&mut self) {
        self.0.retain(|call| !call.caller.was_left_by_jump());
    }

    /// A handler may have forked, and the child's list starts empty.
    #[inline]
    pub fn end(&mut self, call: KernelCall) {
        if let Some(position) = self.0.iter().position(|known| *known == call) {
            self.0.swap_remove(position);
        }
    }

    pub fn any_in(&self, direction: Direction) -> bool {
        self.0.iter().any(|call| call.direction == Some(direction))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
