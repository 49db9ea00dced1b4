//! Opening the ring as far as no peer notices.

use std::net::SocketAddr;
use std::time::Duration;

use super::library::Library;
use super::manager::{Event, Id};
use super::refusal::failed;
use super::rendezvous::open_endpoint;
use crate::stats::Reason;
use crate::sys::await_condition;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Finds the device behind an address of this host, and makes a queue pair that stays unconnected.
pub fn rdma(own: SocketAddr) -> Result<(), Reason> {
    Library::get()?;
    let no_device = |error| failed("find the address's device")(error).reason;
    let id = Id::resolve(own, own).map_err(no_device)?;
    let mut event = None;
    await_condition(RESOLVE_TIMEOUT, || {
        event = id.next_event();
        event.is_some()
    });
    match event {
        Some(Event::AddressResolved) => open_endpoint(id)
            .map(drop)
            .map_err(|refusal| refusal.reason),
        _ => Err(Reason::NoRdmaDevice),
    }
}
