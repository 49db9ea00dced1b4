//! The process's rdma rings, each looked after by the service thread and closed when idle.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::endpoint::Endpoint;
use super::manager::Event;
use super::ring::{RdmaRing, State};
use crate::service::{self, Task};
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

/// How soon a program that has stopped polling is noticed.
const TICK: Duration = Duration::from_millis(5);
/// The same for anything else, while completions wake the service thread.
const WATCHING_TICK: Duration = Duration::from_millis(250);
const IDLE_LIMIT: Duration = Duration::from_secs(1);

static RINGS: PerProcess<Mutex<Vec<Arc<RdmaRing>>>> = PerProcess::new();

pub fn rings() -> Vec<Arc<RdmaRing>> {
    lock(RINGS.get()).clone()
}

pub fn keep(ring: RdmaRing, endpoint: Arc<Endpoint>) -> Arc<RdmaRing> {
    let ring = Arc::new(ring);
    lock(RINGS.get()).push(Arc::clone(&ring));
    let keeper = Keeper {
        ring: Arc::clone(&ring),
        endpoint: Some(endpoint),
        descriptors: [None; _],
        is_watching: false,
        last_used: Moment::now(),
    };
    service::schedule(keeper, Duration::ZERO);
    ring
}

struct Keeper {
    ring: Arc<RdmaRing>,
    endpoint: Option<Arc<Endpoint>>,
    descriptors: [Option<RawFd>; 3],
    is_watching: bool,
    last_used: Moment,
}

impl Keeper {
    fn take_events(&self) {
        let next = || self.endpoint.as_ref()?.id.next_event();
        while let Some(event) = next() {
            match event {
                Event::Established(_) => {}
                Event::Request(id, _) => id.reject(&[]),
                ending => {
                    if self.ring.change(|state| state.session.fail())
                        && let Event::Ended(name) = ending
                    {
                        log::info!("rdma: the connection ended with {name:?}");
                    }
                    return;
                }
            }
        }
    }

    /// The partner counts on whatever the device took, so that is collected after it has stopped.
    fn close_queue_pair(&mut self) {
        if let Some(endpoint) = self.endpoint.take() {
            endpoint.id.disconnect();
            drop(self.ring.change(|state| {
                state.drain();
                state.wire.take()
            }));
            endpoint.context.follow_descriptors();
        }
    }

    fn reap(&self) {
        let over = self.ring.change(|state| {
            let over = state.session.reap();
            (over.iter()).for_each(|&tag| state.enrolment.release_flow(tag));
            over
        });
        if let Some(endpoint) = &self.endpoint {
            over.into_iter().for_each(|tag| endpoint.deregister(tag));
        }
    }

    fn follow_guardian(&self) {
        if self
            .ring
            .change(|state| state.enrolment.standing())
            .is_outdated()
        {
            self.ring.change(|state| {
                state.session.on_guardian_change();
                state.enrolment.release();
            });
        }
    }

    fn close(&mut self) {
        lock(RINGS.get()).retain(|ring| !Arc::ptr_eq(ring, &self.ring));
        self.ring.change(|state| {
            state.enrolment.release();
            if let Some(control) = state.control.take() {
                control.hang_up();
            }
            state.session.on_peer_death();
        });
        self.close_queue_pair();
    }
}

impl Task for Keeper {
    fn run(&mut self) -> Option<Duration> {
        if std::mem::take(&mut self.is_watching) {
            self.ring.end_watch();
        }
        self.ring.serve();
        self.take_events();
        if self.ring.has_failed() {
            self.close_queue_pair();
        }
        self.reap();
        self.follow_guardian();
        let look = |state: &mut State| {
            let control = state.control.as_ref().map(|control| control.fd());
            let session = &state.session;
            (control, session.is_empty(), session.outbox.is_empty())
        };
        let (control, has_no_flows, has_said_all) = self.ring.change(look);
        if !has_no_flows || !has_said_all {
            self.last_used = Moment::now();
        }
        if self.ring.is_partner_gone() || self.last_used.elapsed() > IDLE_LIMIT {
            self.close();
            return None;
        }
        self.is_watching = !self.ring.was_polled.swap(false, Relaxed);
        let completions = self.is_watching.then(|| self.ring.watch()).flatten();
        let events = self.endpoint.as_ref().map(|endpoint| endpoint.id.fd());
        self.descriptors = [control, completions, events];
        Some(if self.is_watching && has_said_all {
            WATCHING_TICK
        } else {
            TICK
        })
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.descriptors.into_iter().flatten().collect()
    }
}
