//! Whether the device is fit for use: its own events, and failures seen on the data path.

use std::os::fd::RawFd;

use rustix::event::EventfdFlags;
use zerocopy::FromZeros;

use super::bindings as c;
use super::context::Context;
use super::library::last_error;
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result};

/// The most events that one check takes. The descriptor stays readable if there are more.
const EVENTS_PER_CHECK: usize = 64;

pub struct Health {
    /// An epoll set of the device's events and `raised`.
    alarms: PrivateFd,
    /// An eventfd, for failures that come with no event.
    raised: PrivateFd,
    port: u8,
    /// Whether to heed what an InfiniBand subnet's manager does to the port.
    is_on_subnet: bool,
    has_subnet_changed: bool,
    pub have_gids_changed: bool,
    failure: Option<Obstacle>,
}

impl Health {
    pub fn watch(context: &Context, port: u8, is_on_subnet: bool) -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let raised = PrivateFd::open(|| rustix::event::eventfd(0, flags))?;
        Ok(Self {
            alarms: PrivateFd::watching([&context.events.fd, &raised])?,
            raised,
            port,
            is_on_subnet,
            has_subnet_changed: false,
            have_gids_changed: false,
            failure: None,
        })
    }

    /// Whether paths may have changed since the last call.
    pub fn take_subnet_change(&mut self) -> bool {
        std::mem::take(&mut self.has_subnet_changed)
    }

    pub fn alarms(&self) -> RawFd {
        self.alarms.number()
    }

    #[inline]
    pub fn verdict(&self) -> Result<(), Obstacle> {
        self.failure.map_or(Ok(()), Err)
    }

    /// Takes the outcome of a step that the device cannot do without.
    #[inline(always)]
    pub fn require(&mut self, step: &str, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.fail_at(step, error);
        }
    }

    #[cold]
    fn fail_at(&mut self, step: &str, error: Errno) {
        let obstacle = Reason::DeviceFailed.into();
        self.fail(obstacle, format_args!("cannot {step}: {error}"));
    }

    #[cold]
    pub fn fail(&mut self, obstacle: Obstacle, cause: std::fmt::Arguments<'_>) {
        if self.failure.is_none() {
            log::info!("verbs: {cause}");
            self.failure = Some(obstacle);
            let _ = self
                .raised
                .with(|fd| rustix::io::write(fd, &1u64.to_ne_bytes()));
        }
    }

    pub fn take_events(&mut self, context: &Context) {
        for _ in 0..EVENTS_PER_CHECK {
            let event = match next_event(context) {
                Ok(event) => event,
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(error) => return self.require("read the device's events", Err(error)),
            };
            if let Some(obstacle) = self.judge(&event) {
                let kind = event.event_type;
                self.fail(obstacle, format_args!("the device reported event {kind}"));
            }
        }
    }

    fn judge(&mut self, event: &c::ibv_async_event) -> Option<Obstacle> {
        // SAFETY: it is asked only of an event of a port, which carries the port's number.
        let is_our_port = || unsafe { event.element.port_num } == self.port.into();
        match event.event_type {
            c::IBV_EVENT_PORT_ERR => is_our_port().then_some(Obstacle::LinkDown),
            c::IBV_EVENT_LID_CHANGE | c::IBV_EVENT_SM_CHANGE | c::IBV_EVENT_CLIENT_REREGISTER => {
                self.has_subnet_changed |= is_our_port();
                None
            }
            // The queue pair and the address handles know both by their places in a table.
            c::IBV_EVENT_PKEY_CHANGE | c::IBV_EVENT_GID_CHANGE => {
                self.have_gids_changed |= is_our_port();
                (self.is_on_subnet && is_our_port()).then_some(Obstacle::Starting)
            }
            c::IBV_EVENT_DEVICE_FATAL
            | c::IBV_EVENT_CQ_ERR
            | c::IBV_EVENT_QP_FATAL
            | c::IBV_EVENT_QP_REQ_ERR
            | c::IBV_EVENT_QP_ACCESS_ERR => Some(Reason::DeviceFailed.into()),
            _ => None,
        }
    }
}

/// The event is acknowledged at once, or destroying the object that it names would hang.
fn next_event(context: &Context) -> Result<c::ibv_async_event> {
    let mut event = c::ibv_async_event::new_zeroed();
    // SAFETY: the context is open, and only an event that was got is acknowledged.
    context.events.lend(|| unsafe {
        if (context.library.ibv_get_async_event)(context.as_ptr(), &mut event) != 0 {
            return Err(last_error());
        }
        (context.library.ibv_ack_async_event)(&mut event);
        Ok(event)
    })
}
