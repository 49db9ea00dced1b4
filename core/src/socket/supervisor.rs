//! The service thread's standing task: it gives flows back when the host's rules change, and renews
//! the admissions that would lapse.

use std::os::fd::RawFd;
use std::time::Duration;

use super::kinds::{SOCKETS, Socket};
use super::stream::PROBE_GAP;
use crate::fd::Handle;
use crate::guardian::{self, GuardianId};
use crate::handover::{Release, Unread};
use crate::host;
use crate::ring::nic;
use crate::service::{self, Beat, Task};
use crate::stats::Reason;
use crate::sys::clock::Moment;

const REVIEW_GAP: Duration = Duration::from_millis(400);
/// More at once could overrun the kernel's backlog, which everyone shares.
const MOST_PROBES: usize = 256;
/// Further idle flows are given back, since their probes would cost more than the kernel does.
const MOST_IDLE_PROBES: usize = 64;

#[derive(Default)]
pub struct Supervisor {
    obeyed: (u64, Option<GuardianId>),
    next_review: Moment,
    /// The streams that are being probed come first, and then those that wait for their turn.
    probed: Vec<Handle<Socket>>,
}

impl Supervisor {
    fn review(&mut self, now: Moment) {
        let mut idle = 0;
        for mut socket in SOCKETS.each() {
            let is_idle = match &mut *socket {
                Socket::Listener(_) => None,
                Socket::Stream(stream) => stream.review(now),
                Socket::Datagram(datagram) => {
                    datagram.review(now);
                    None
                }
            };
            idle += usize::from(is_idle == Some(true));
            match is_idle {
                Some(true) if idle > MOST_IDLE_PROBES => {
                    socket.give_back(Release::for_now(Reason::Idle, Unread::Keep))
                }
                Some(_) => self.probed.push(socket.handle()),
                None => {}
            }
        }
    }

    fn probe(&mut self, now: Moment) {
        let mut under_way = 0;
        self.probed.retain(|handle| {
            let goes_on = under_way == MOST_PROBES
                || match handle.lock().as_deref_mut() {
                    Some(Socket::Stream(stream)) => {
                        let passes = stream.probe(now);
                        if passes == Some(false) {
                            service::schedule(Mending(*handle), PROBE_GAP);
                        }
                        passes.is_none()
                    }
                    _ => false,
                };
            under_way = MOST_PROBES.min(under_way + usize::from(goes_on));
            goes_on
        });
    }
}

impl Task for Supervisor {
    fn run(&mut self) -> Option<Duration> {
        let is_wary = host::look();
        let patience = host::patience();
        let latest = (
            host::generation(),
            guardian::present().ok().map(|it| it.tenure),
        );
        if latest != self.obeyed {
            for mut socket in SOCKETS.each() {
                match &mut *socket {
                    Socket::Listener(_) => {}
                    Socket::Stream(stream) => stream.obey(),
                    Socket::Datagram(datagram) => datagram.obey(),
                }
            }
            self.obeyed = latest;
        }
        host::close_taps(true);
        let (answered, now) = (host::take_answered(), Moment::now());
        if !answered.is_empty() {
            for mut socket in SOCKETS.each() {
                if let Socket::Datagram(datagram) = &mut *socket {
                    datagram.heed_answers(&answered, now);
                }
            }
        }
        if is_wary && now >= self.next_review && self.probed.is_empty() {
            self.next_review = now + (REVIEW_GAP - PROBE_GAP);
            self.review(now);
        }
        self.probe(now);
        let gap = match () {
            _ if !self.probed.is_empty() => PROBE_GAP,
            // Nothing announces a change to iptables-legacy, or a flow's first answer.
            _ if !nic::are_all_closed() || host::expects_answers() => Beat::Slow.until_next(),
            _ if is_wary => REVIEW_GAP.min(self.next_review - now + PROBE_GAP),
            _ => service::PERIOD,
        };
        Some(patience.map_or(gap, |patience| gap.min(patience + PROBE_GAP)))
    }

    fn descriptors(&self) -> Vec<RawFd> {
        host::descriptors()
    }

    fn on_thread_end(&mut self) {
        self.probed.drain(..).for_each(end_probe);
    }
}

fn end_probe(socket: Handle<Socket>) {
    if let Some(Socket::Stream(stream)) = socket.lock().as_deref_mut() {
        stream.end_probe();
    }
}

/// Sees to it that a lost probe does not end a connection later.
struct Mending(Handle<Socket>);

impl Task for Mending {
    fn run(&mut self) -> Option<Duration> {
        match &mut *self.0.lock()? {
            Socket::Stream(stream) => stream.mend_lost_probe(Moment::now()),
            _ => None,
        }
    }

    fn on_thread_end(&mut self) {
        end_probe(self.0);
    }
}
