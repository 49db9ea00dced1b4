//! A socket's request for an rdma channel. The service thread does the work.

use std::sync::Arc;
use std::time::Duration;

use super::joining::Wish;
use super::proof::Role;
use super::refusal::failure;
use super::remote::RdmaChannel;
use super::rendezvous::{Outcome, Rendezvous, Turn};
use crate::config;
use crate::handover::Refusal;
use crate::proto::FlowKey;
use crate::ring::FlowOwner;
use crate::ring::channel::fitting_capacity;
use crate::service;
use crate::stats::Reason;
use crate::sys::lock;

/// Dropping it calls the pairing off.
pub struct Pairing(Arc<Outcome>);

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
    ) -> Result<Self, Refusal> {
        let turn = Turn::take()?;
        service::require().map_err(|_| failure(Reason::OutOfResources))?;
        let wish = Wish {
            key,
            remote: key.remote().ok_or(failure(Reason::NotConnected))?,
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
    pub fn advance(&self) -> Result<Option<RdmaChannel>, Refusal> {
        lock(&self.0).take().transpose()
    }
}
