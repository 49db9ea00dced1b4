//! When Linux would give a silent peer up, which our engine and a rebuilt socket have to agree with.

use std::time::Duration;

use libc::IPPROTO_TCP;

use super::blueprint::KEEPALIVE;
use crate::proto::tcp::{Micros, Patience};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::proc;

const SHORTEST_RTO: Duration = Duration::from_millis(200);
const LONGEST_RTO: Duration = Duration::from_secs(120);
/// The engine's usual run of timeouts would outlast a limit below this.
const SHORT_LIMIT: Duration = Duration::from_secs(2);

fn user_timeout(kernel: KernelSocket) -> Option<Duration> {
    let milliseconds: u32 = kernel.option((IPPROTO_TCP, libc::TCP_USER_TIMEOUT)).ok()?;
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds.into()))
}

/// Keepalive counts from the give-back, so a short one has an idle flow given back sooner.
pub(super) fn patience(kernel: KernelSocket) -> Patience {
    let mut patience = Patience::default();
    if user_timeout(kernel).is_some_and(|limit| limit < SHORT_LIMIT) {
        patience.timeouts = 1;
    }
    if kernel.option(KEEPALIVE) == Ok(1)
        && let Ok(seconds) = kernel.option::<u32>((IPPROTO_TCP, libc::TCP_KEEPIDLE))
    {
        patience.silence = patience.silence.min(Micros::from(seconds) * 250_000);
    }
    patience
}

/// How long retransmissions go on after the first.
pub(super) fn retransmission_limit(kernel: KernelSocket) -> Duration {
    user_timeout(kernel).unwrap_or_else(|| {
        let retries = proc::sysctl("net/ipv4/tcp_retries2").unwrap_or(15).min(255) as u32;
        let timeout = |retry: u32| LONGEST_RTO.min(SHORTEST_RTO * (1 << retry.min(10)));
        (0..=retries).map(timeout).sum()
    })
}
