//! Whether the kernel can have a connection back from a NIC ring, and its return.

use std::time::Duration;

use super::NicPath;
use crate::fd::EachWay;
use crate::handover::{Doubt, Event, TookBack};
use crate::proto::tcp::{Engine, StopCause};
use crate::socket::base::Base;
use crate::socket::stream::meter::Meter;
use crate::socket::stream::path::StreamPath;
use crate::socket::stream::route::Egress;
use crate::socket::stream::timeouts;
use crate::stats::Reason;
use crate::sys::clock::{self, Moment};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::tcp_info::TcpInfo;

impl NicPath {
    pub(super) fn ask_route(&self, base: &Base) -> Event {
        let connection = &self.link.channel;
        if Egress::is_missing(base) {
            // It may have been taken away on purpose, as by a blackhole route.
            connection.mute();
            return Event::HasRoute(false);
        }
        if connection.inspect(Engine::stop_cause) == Some(Some(StopCause::Unreachable)) {
            return Event::Stalled {
                left: Duration::ZERO,
                may_run_on: false,
            };
        }
        let Some(since) = connection
            .inspect(|engine| engine.gauges().stalled_since)
            .flatten()
        else {
            return Event::HasRoute(true);
        };
        let stalled = clock::since(since);
        let is_only_silent =
            connection.inspect(Engine::stop_cause) == Some(Some(StopCause::Timeouts));
        Event::Stalled {
            left: timeouts::retransmission_limit(base.kernel()).saturating_sub(stalled),
            may_run_on: is_only_silent
                && !self.is_barred
                && !connection.is_muted()
                && !self.has_lost_guardian()
                && connection.ring().failure().is_none()
                && self.follow_route(base).is_some(),
        }
    }

    /// For a connection that was stalled as it left. The answer may have come just before the engine stopped.
    pub(super) fn is_answered(&self, kernel: KernelSocket) -> bool {
        let is_silent = |info: TcpInfo| info.is_established() && info.bytes_acked == 0;
        !kernel.tcp_info().is_ok_and(is_silent)
            || self.stop_cause != Some(StopCause::Unreachable) && kernel.outgoing() == Ok(0)
    }

    pub fn has_lost_guardian(&self) -> bool {
        self.custody.has_lost_guardian()
    }

    pub(super) fn return_to_kernel(&mut self, base: &mut Base, meter: &mut Meter) -> TookBack {
        // A socket that stays on the kernel for another cause may be on its way to another process.
        if !self.is_barred && base.kernel_only().is_none_or(|it| it == Reason::Closing) {
            self.link.channel.let_rule_linger();
        }
        if self.connection().is_some() {
            self.close_accounts(base, meter);
        }
        let took_back = self.custody.take_back(base, meter);
        self.fetch_send_stamps(base);
        took_back
    }

    /// Records what the engine has done, while it is still there to ask.
    fn close_accounts(&mut self, base: &Base, meter: &mut Meter) {
        self.count_retransmissions(base)
            .inspect(|&totals| meter.history.segments.add(totals.into()));
        // A stranded flow gets another engine.
        self.retransmissions_counted = 0;
        let connection = &self.link.channel;
        self.doubt = self.doubt.max(connection.inspect(doubt_of).flatten());
        self.stop_cause = connection.inspect(Engine::stop_cause).flatten();
        meter.history.sample(self.activity(), Moment::now());
        // The rebuilt socket counts the unread bytes as received again.
        let EachWay([received, sent]) = self.totals();
        let unread = connection.inspect(Engine::unread_len).unwrap_or(0);
        (meter.history).close(EachWay([received.wrapping_sub(unread as u64), sent]));
    }
}

/// Each borrow starts the timers anew, so a dead peer would never be given up.
fn doubt_of(engine: &Engine) -> Option<Doubt> {
    match engine.stop_cause() {
        _ if engine.gauges().timeouts > 0 => Some(Doubt::Path),
        cause => (cause == Some(StopCause::Idle)).then_some(Doubt::Silence),
    }
}
