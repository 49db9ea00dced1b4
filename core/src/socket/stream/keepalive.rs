//! Asking the kernel, with no privilege, whether a connection's segments still pass both ways.
//!
//! On a socket that has been silent for a second, keepalive with an idle time of 1 sends a probe at the
//! next tick. It carries no byte, and turning keepalive off again leaves the connection unharmed.

use std::ffi::c_int;
use std::time::Duration;

use smallvec::SmallVec;

use super::blueprint::KEEPALIVE;
use crate::sys::Result;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::tcp_info::TcpInfo;

const IDLE_TIME: OptionName = (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE);
const PROBE_COUNT: OptionName = (libc::IPPROTO_TCP, libc::TCP_KEEPCNT);
const USER_TIMEOUT: OptionName = (libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT);
/// In this order, since only a new idle time counts the silence so far. The first is needed only after
/// a lost probe, and keeps the kernel from giving the peer up.
const SETTINGS: [(OptionName, c_int); 3] =
    [(USER_TIMEOUT, c_int::MAX), (KEEPALIVE, 1), (IDLE_TIME, 1)];
/// A second, and the kernel's longest ticks.
pub(super) const NEEDED_SILENCE: Duration = Duration::from_millis(1030);
/// A probe leaves at the kernel's next tick.
pub const PROBE_GAP: Duration = Duration::from_millis(20);
const ANSWER_LIMIT: Duration = Duration::from_millis(200);

/// Whether a probe changes this option for a moment.
pub fn is_probed_with(option: OptionName) -> bool {
    SETTINGS.iter().any(|&(name, _)| name == option)
}

/// Linux counts a lost probe of ours among the connection's own, until anything is acknowledged. If
/// that would have it end the connection in place of sending its first, this is the time left.
pub(super) fn time_to_mend(kernel: KernelSocket, info: &TcpInfo) -> Option<Duration> {
    let option = |name| kernel.option::<u32>(name).ok();
    let is_fatal = info.unanswered_probes() > 0
        && info.is_established()
        && option(KEEPALIVE)? != 0
        && (option(USER_TIMEOUT)? != 0 || option(PROBE_COUNT)? == 1);
    is_fatal.then_some(())?;
    Duration::from_secs(option(IDLE_TIME)?.into()).checked_sub(info.silence() + ANSWER_LIMIT)
}

pub(super) struct Probe {
    usual: SmallVec<[(OptionName, c_int); 3]>,
    sent: Moment,
}

impl Probe {
    pub fn send(kernel: KernelSocket, info: &TcpInfo) -> Result<Self> {
        let settings = &SETTINGS[usize::from(info.unanswered_probes() == 0)..];
        let usual = (settings.iter())
            .map(|&(option, _)| Ok((option, kernel.option(option)?)))
            .collect::<Result<_>>()?;
        for &(option, value) in settings {
            let _ = kernel.set_option(option, value);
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
        // The kernel's timer must not find our idle time beside the program's limit.
        let (limit, keepalive) = self.usual.split_at(self.usual.len() - 2);
        for &(option, value) in keepalive.iter().chain(limit) {
            let _ = kernel.set_option(option, value);
        }
    }
}
