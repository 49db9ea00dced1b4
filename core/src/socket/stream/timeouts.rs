//! When Linux would give a silent peer up, which our engine and a rebuilt socket have to agree with.

use std::time::Duration;

use libc::IPPROTO_TCP;

use crate::proto::tcp::{Micros, Patience, WhenIdle};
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

/// An eager flow stays, and the engine does its keepalive. For any other that counts from the
/// give-back, so a short one has it given back sooner.
pub(super) fn patience(kernel: KernelSocket, keeps_alive: bool, is_eager: bool) -> Patience {
    let (mut patience, limit) = (Patience::default(), user_timeout(kernel));
    if limit.is_some_and(|limit| limit < SHORT_LIMIT) {
        patience.timeouts = 1;
    }
    if is_eager {
        patience.when_idle = WhenIdle::Stay;
    }
    let option = |name| kernel.option::<u32>((IPPROTO_TCP, name)).ok();
    let seconds = |name| Some(Micros::from(option(name)?.max(1)) * 1_000_000);
    if keeps_alive && let Some(idle) = seconds(libc::TCP_KEEPIDLE) {
        patience.silence = patience.silence.min(idle / 4);
        if is_eager
            && let Some((interval, count)) =
                seconds(libc::TCP_KEEPINTVL).zip(option(libc::TCP_KEEPCNT))
        {
            let within = |limit: Duration| {
                (limit.as_micros() as Micros)
                    .saturating_sub(idle)
                    .div_ceil(interval)
            };
            let count = limit.map_or(count, |limit| within(limit).max(1) as u32);
            patience.when_idle = WhenIdle::Probe {
                idle,
                interval,
                count,
            };
        }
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
