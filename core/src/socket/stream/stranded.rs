//! What the driver does for a stranded flow: one whose engine runs on, since no guardian can give it back.
//!
//! Its endings are shown on the parked socket, which wakes every kind of wait as Linux would.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::Shutdown;

use super::blueprint::{NO_QUEUE, QUEUE};
use super::orphan::Orphan;
use super::route::Egress;
use super::{take_back, timeouts};
use crate::guardian::{self, GuardianId};
use crate::handover::{Event, PendingError, Release, Unread};
use crate::host;
use crate::proto::tcp::{Engine, PeerEnd, StopCause};
use crate::ring::nic::Connection;
use crate::socket::base::Base;
use crate::stats::Reason;
use crate::sys::clock::{self, Moment};
use crate::sys::{Errno, signal};

/// Its ring has stopped following the routes.
const ROUTE_GAP: Duration = Duration::from_secs(1);

const BARRED: Release = Release::for_now(Reason::RulesChanged, Unread::Flush);

pub(super) struct Stranding {
    connection: Arc<Connection>,
    /// The guardian that has failed to take it, if any was there.
    tried: Option<GuardianId>,
    /// [`host::changes`], when it was admitted.
    changes: u64,
    retransmission_limit: Duration,
    next_route: Moment,
    lacks_route: bool,
    /// Its route leads through another interface now, which may be a tunnel.
    has_moved: bool,
    is_barred: bool,
    /// Nothing will follow the bytes that are unread now.
    pub is_input_over: bool,
    is_output_over: bool,
    has_failed: bool,
}

impl Stranding {
    /// Called when the engine has started again.
    pub fn new(base: &mut Base, connection: Arc<Connection>, changes: u64) -> Box<Self> {
        let fd = base.kernel().0;
        log::info!("descriptor {fd}: stays on its ring, since no guardian can give it back");
        // The parked socket may be on another port now, as after a refill.
        if base.kernel().local_address() != base.local() {
            log::info!("descriptor {fd}: has lost its port, and stays there until it ends");
            base.note_readdressing();
        }
        Box::new(Self {
            connection,
            tried: guardian::present().ok().map(|contact| contact.tenure),
            changes,
            retransmission_limit: timeouts::retransmission_limit(base.kernel()),
            next_route: Moment::default(),
            lacks_route: false,
            has_moved: false,
            is_barred: false,
            is_input_over: false,
            is_output_over: false,
            has_failed: false,
        })
    }

    /// The error for a send with these `flags`, if no more may be sent.
    pub fn refuse_send(&self, flags: c_int) -> Option<Errno> {
        if self.is_output_over && flags & libc::MSG_NOSIGNAL == 0 {
            signal::raise_broken_pipe();
        }
        self.is_output_over.then_some(Errno::PIPE)
    }

    /// In place of the kernel's, whose FIN would have a stale number.
    pub fn shut_down(&mut self, base: &Base, how: c_int) {
        if how != libc::SHUT_RD {
            self.is_output_over = true;
            self.connection.finish();
            base.link().inspect(|link| link.revise());
        }
        if how != libc::SHUT_WR {
            self.end_input(base);
        }
    }

    fn end_input(&mut self, base: &Base) {
        if !std::mem::replace(&mut self.is_input_over, true) {
            let _ = (base.kernel()).with(|fd| rustix::net::shutdown(fd, Shutdown::Read));
        }
    }

    /// Shows the program what has become of the connection.
    pub fn tend(&mut self, base: &mut Base) -> Option<Event> {
        let limit = (!self.has_failed).then_some(self.retransmission_limit)?;
        let is_unanswered = |engine: &Engine| {
            engine.stop_cause() == Some(StopCause::Unreachable)
                || (engine.gauges().stalled_since).is_some_and(|start| clock::since(start) >= limit)
        };
        match self.connection.closing()?.peer {
            PeerEnd::Reset => self.fail(base, Errno::CONNRESET),
            PeerEnd::Unserved => self.abandon(base),
            _ if self.connection.inspect(is_unanswered)? => self.fail(base, Errno::TIMEDOUT),
            PeerEnd::Finished => self.end_input(base),
            PeerEnd::Open => {}
        }
        let is_proved = !self.has_moved && self.changes == host::changes();
        if self.is_barred || self.has_failed || is_proved {
            return None;
        }
        // Only the kernel could show that the new rules let it pass.
        self.is_barred = true;
        self.connection.mute();
        Some(Event::GiveBack(BARRED))
    }

    /// Bytes that have arrived stay readable.
    fn fail(&mut self, base: &mut Base, error: Errno) {
        self.connection.mute();
        (self.is_input_over, self.is_output_over, self.has_failed) = (true, true, true);
        base.kernel().reset();
        base.kernel().take_error();
        base.set_error(PendingError::Held(error));
    }

    /// Resets the connection at both ends.
    pub fn abandon(&mut self, base: &mut Base) {
        self.connection.reset();
        self.connection.release();
        if !self.has_failed {
            self.fail(base, Errno::CONNRESET);
        }
    }

    /// As on Linux, unread bytes reset the connection.
    pub fn orphan(&mut self, base: &mut Base) {
        let kernel = base.kernel();
        if self.has_failed || self.connection.unread() > 0 || take_back::resets_on_close(kernel) {
            return self.abandon(base);
        }
        // Another thread's write must fail, and not vanish in the parked socket.
        let _ = kernel.set_option(QUEUE, NO_QUEUE);
        let is_cut_short = base.holding().is_shared() && !self.is_output_over;
        Orphan::adopt(Arc::clone(&self.connection), is_cut_short, self.changes);
    }

    /// Says whether a give-back is worth another try, and then the engine leaves endings to the kernel again.
    pub fn seek_guardian(&mut self, base: &Base) -> bool {
        let (connection, now) = (&self.connection, Moment::now());
        if !self.has_failed && now >= self.next_route {
            self.next_route = now + ROUTE_GAP;
            let (egress, ring) = (Egress::to_peer(base), connection.ring());
            self.has_moved |=
                (egress.as_ref()).is_ok_and(|it| it.route.interface != ring.interface);
            let template = egress.and_then(|it| it.template(ring));
            self.lacks_route = template.is_err() && Egress::is_missing(base);
            connection.set_muted(self.lacks_route || self.has_moved || self.is_barred);
            (template.into_iter()).for_each(|template| connection.set_template(template));
        }
        guardian::reach(false).is_ok_and(|contact| Some(contact.tenure) != self.tried)
            && !self.is_input_over
            && !self.lacks_route
            && connection.leave_endings_to_kernel()
    }
}
