//! A socket's request for an rdma channel. The service thread does the work.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::proof::Role;
use super::rendezvous::{Rendezvous, Wish};
use crate::config;
use crate::proto::FlowKey;
use crate::ring::channel::{Channel, fitting_capacity};
use crate::ring::{FlowOwner, service};
use crate::stats::Reason;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

/// Each holds a descriptor, and a caller's also a queue pair.
const MOST_AT_ONCE: usize = 64;

static UNDER_WAY: PerProcess<AtomicUsize> = PerProcess::new();

pub(super) type Outcome = Mutex<Option<Result<Channel, Reason>>>;

/// Dropping it calls the pairing off.
pub struct Pairing(Arc<Outcome>);

/// A place among the pairings that are under way.
pub(super) struct Turn(());

impl Drop for Turn {
    fn drop(&mut self) {
        UNDER_WAY.get().fetch_sub(1, Relaxed);
    }
}

pub fn is_on() -> bool {
    config::current().rdma_key.is_some()
}

impl Pairing {
    /// `has_connected` tells the end that made the TCP connection from the one that accepted it.
    pub fn start(
        key: FlowKey,
        has_connected: bool,
        capacity: usize,
        owner: Arc<dyn FlowOwner>,
    ) -> Result<Self, Reason> {
        let (earlier, turn) = (UNDER_WAY.get().fetch_add(1, Relaxed), Turn(()));
        if earlier >= MOST_AT_ONCE {
            return Err(Reason::Pairing);
        }
        service::is_running().map_err(|_| Reason::OutOfResources)?;
        let wish = Wish {
            key,
            remote: key.remote().ok_or(Reason::NotConnected)?,
            role: if has_connected {
                Role::Listener
            } else {
                Role::Caller
            },
            capacity: fitting_capacity(key.protocol(), capacity),
            owner,
        };
        let outcome = Arc::default();
        let rendezvous = Rendezvous::new(wish, Arc::downgrade(&outcome), turn)?;
        service::schedule(rendezvous, Duration::ZERO);
        Ok(Self(outcome))
    }

    /// Gives the channel once there is one.
    pub fn advance(&self) -> Result<Option<Channel>, Reason> {
        lock(&self.0).take().transpose()
    }
}
