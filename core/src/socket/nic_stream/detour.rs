//! Noticing that the peer's segments arrive somewhere else than ours leave.
//!
//! No route tells. They miss the steering rule, and the parked socket drops them.

use std::sync::Arc;
use std::time::Duration;

use crate::ring::nic::Connection;
use crate::service;
use crate::socket::state::Socket;
use crate::stats::Reason;

const GAP: Duration = Duration::from_millis(20);
/// One may have passed the NIC just before its rule.
const TELLING_DROPS: u32 = 2;

impl Socket {
    /// Watches a new borrow until its first segment has come through the ring.
    pub(super) fn watch_for_detour(&self, connection: &Arc<Connection>) {
        let (handle, watched) = (self.handle, Arc::downgrade(connection));
        let Ok(drops_before) = self.kernel().drops() else {
            return;
        };
        let look = move || {
            let mut socket = handle.lock()?;
            (socket.connection()).filter(|now| Arc::as_ptr(now) == watched.as_ptr())?;
            let drops = socket.kernel().drops().ok()?.wrapping_sub(drops_before);
            match socket.ask_engine(|engine| engine.totals().segments_received)? {
                0 if drops < TELLING_DROPS => return Some(GAP),
                0 => socket.pin(Reason::AsymmetricRoute),
                _ => {}
            }
            None
        };
        service::schedule(look, GAP);
    }
}
