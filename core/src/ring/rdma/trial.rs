//! Opening the ring as far as no peer notices.

use std::net::SocketAddr;
use std::time::Duration;

use super::library::Library;
use super::manager::{Event, Id};
use super::rendezvous::{failed, open_endpoint};
use crate::stats::Reason;
use crate::sys::await_condition;

const PATIENCE: Duration = Duration::from_secs(2);

/// Finds the device behind an address of this host, and makes a queue pair that stays unconnected.
pub fn rdma(own: SocketAddr) -> Result<(), Reason> {
    Library::get()?;
    let id = Id::resolve(own, own).map_err(failed("find the address's device"))?;
    let mut event = None;
    await_condition(PATIENCE, || {
        event = id.next_event();
        event.is_some()
    });
    match event {
        Some(Event::AddressResolved) => open_endpoint(id).map(drop),
        _ => Err(Reason::NoRdmaDevice),
    }
}
