//! Asking the kernel, with no privilege, whether a connection's segments still pass both ways.
//!
//! On a socket that has been silent for a second, keepalive with an idle time of 1 sends a probe at the
//! next tick. It carries no byte, and turning keepalive off again leaves the connection unharmed.

use std::ffi::c_int;
use std::time::Duration;

use super::blueprint::KEEPALIVE;
use crate::sys::Result;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::{KernelSocket, OptionName};

/// In this order. Only a new idle time counts the silence so far.
const OPTIONS: [OptionName; 2] = [KEEPALIVE, (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE)];
/// A second, and the kernel's longest ticks.
pub(super) const NEEDED_SILENCE: Duration = Duration::from_millis(1030);
const ANSWER_LIMIT: Duration = Duration::from_millis(200);

/// Whether a probe changes this option for a moment.
pub fn is_probed_with(option: OptionName) -> bool {
    OPTIONS.contains(&option)
}

pub(super) struct Probe {
    usual: [c_int; 2],
    sent: Moment,
}

impl Probe {
    pub fn send(kernel: KernelSocket) -> Result<Self> {
        let usual = [kernel.option(OPTIONS[0])?, kernel.option(OPTIONS[1])?];
        for option in OPTIONS {
            let _ = kernel.set_option(option, 1);
        }
        Ok(Self {
            usual,
            sent: Moment::now(),
        })
    }

    /// Whether it has been answered, once that is known.
    pub fn verdict(&self, kernel: KernelSocket) -> Option<bool> {
        let now = Moment::now();
        // The peer's own probes arrive too, but only an answer ends the silence.
        let longest = (now - self.sent) + NEEDED_SILENCE / 2;
        let is_answered = (kernel.tcp_info()).is_ok_and(|info| info.silence() < longest);
        (is_answered || now > self.sent + ANSWER_LIMIT).then_some(is_answered)
    }

    pub fn end(self, kernel: KernelSocket) {
        for (option, value) in OPTIONS.into_iter().zip(self.usual) {
            let _ = kernel.set_option(option, value);
        }
    }
}
