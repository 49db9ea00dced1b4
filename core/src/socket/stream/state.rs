//! What the service thread sees of a borrowed stream, and what the program is told of it.

use super::driver::{AnyPath, Steady, Stream, on_path};
use super::path::StreamPath;
use crate::fd::Direction;
use crate::handover::{Attention, Event, Inflow, Outflow};
use crate::proto::tcp::Engine;
use crate::service;
use crate::socket::base::Activity;
use crate::socket::buffers;
use crate::sys::Result;
use crate::sys::clock::Moment;
use crate::sys::tcp_info::Progress;

impl Stream {
    /// The watchdog's visit.
    pub(in crate::socket) fn attend(&mut self, is_busy: bool) -> Attention {
        if self.handover.is_leaving() {
            return self.base.unwatch();
        }
        let now = Moment::now();
        if let AnyPath::Rdma(path) = &self.path {
            path.gather();
            self.follow_switch();
        }
        self.sample(now);
        let activity = match self.meter.history.idle(Direction::Send, now).is_zero() {
            true => Activity::Sending,
            false => Activity::Receiving,
        };
        let attention = self.base.attend(is_busy, activity, now);
        let event = match (attention, &mut self.path) {
            (Attention::Neglected(pause), _) => Some(Event::Neglected(pause)),
            // It shows that what comes through the kernel from now on is later than the ring's bytes.
            (Attention::Quiet, AnyPath::Local(path)) => path.check_kernel(self.base.kernel()),
            (_, AnyPath::Rdma(path)) if !path.link.channel.is_order_known() => {
                path.check_kernel(self.base.kernel())
            }
            _ => None,
        };
        self.report(event);
        attention
    }

    pub(super) fn sample(&mut self, now: Moment) {
        let history = &mut self.meter.history;
        match &self.path {
            // It has no engine before or after it runs.
            AnyPath::Nic(path) if path.connection().is_none() => {}
            AnyPath::Nic(path) => _ = history.sample(path.activity(), now),
            paired => {
                let burst = on_path!(paired, path => history.sample(path.activity(), now));
                history.tune(self.base.kernel(), burst.unwrap_or(0));
            }
        }
    }

    /// Called once in a while.
    pub fn shrink_if_idle(&mut self) {
        let now = Moment::now();
        self.sample(now);
        if self.meter.history.idle(Direction::Send, now) >= service::PERIOD / 2 {
            self.local_channel().inspect(|channel| channel.shrink());
        }
    }

    /// Whether its queues are larger than a buffer that the program has set.
    pub fn holds_too_much(&self) -> bool {
        let capacity = match &self.path {
            AnyPath::Local(path) => path.link.channel.capacity(),
            AnyPath::Rdma(path) => path.link.channel.capacity(),
            _ => return false,
        };
        buffers::smallest_chosen(self.base.kernel()).is_some_and(|size| size < capacity)
    }

    /// What TCP_INFO lacks.
    pub fn progress(&mut self) -> Progress {
        let now = Moment::now();
        self.sample(now);
        let present = on_path!(&self.path, path => path.totals()).unwrap_or_default();
        let progress = |engine: Option<&Engine>| self.meter.history.progress(present, engine, now);
        (self.ask_engine(|engine| progress(Some(engine)))).unwrap_or_else(|| progress(None))
    }

    /// What SIOCOUTQ lacks, or SIOCOUTQNSD if `only_unsent`.
    pub fn outgoing(&mut self, only_unsent: bool) -> usize {
        if let Some(unsent) = self.ask_engine(Engine::unsent_len).filter(|_| only_unsent) {
            return unsent;
        }
        if self.undelivered() > 0 && self.handover.outflow() == Outflow::Ring {
            self.run(Event::OutputAwaited);
        }
        match self.handover.outflow() {
            Outflow::Kernel => 0,
            Outflow::Ring | Outflow::Held => self.undelivered(),
        }
    }

    /// Bytes that seem to be missing before the switch may have been read behind our back.
    pub fn recount(&mut self) {
        if self.handover.inflow() == Inflow::Switching && self.view().missing() > Some(0) {
            // After a reset, the kernel's total can be one short.
            let counted = &mut self.meter.on_kernel[Direction::Receive];
            *counted = self.base.kernel().total_read().unwrap_or(0).max(*counted);
        }
    }

    /// What TCP_INQ reports after a receive. An end of file counts as a byte, since a reader that
    /// is told 0 waits for the next edge.
    pub(super) fn left_to_read(&self) -> usize {
        let on_ring = match &self.path {
            _ if self.steady != Steady::Everything => None,
            AnyPath::Local(path) => path.is_quiet().then(|| path.link.channel.unread()),
            AnyPath::Rdma(path) => path.is_quiet().then(|| path.link.channel.unread()),
            _ => None,
        };
        (on_ring.or_else(|| self.ask_engine(Engine::unread_len))).unwrap_or_else(|| {
            let kernel = self.base.kernel();
            let has_ended = kernel.tcp_info().is_ok_and(|info| info.received_fin());
            let readable = (self.handover).readable(kernel.unread().unwrap_or(0), &self.view());
            readable as usize + usize::from(has_ended && !kernel.has_error())
        })
    }

    /// FIONREAD, given the kernel's.
    pub fn readable(&mut self, on_kernel: impl Fn() -> Result<usize>) -> Result<usize> {
        if let Some(unread) = self.ask_engine(Engine::unread_len) {
            return on_kernel().map(|_| unread);
        }
        if !self.base.is_borrowed() {
            return on_kernel();
        }
        self.recount();
        let in_kernel = on_kernel()?;
        let readable = self.handover.readable(in_kernel as u64, &self.view());
        self.look();
        match self.handover.inflow() {
            // The partner may have taken its bytes back just now.
            Inflow::Kernel | Inflow::Returning => on_kernel(),
            _ => Ok(readable as usize),
        }
    }
}
