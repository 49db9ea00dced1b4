//! The endings of a stranded connection, which the kernel cannot see to.

use std::sync::Arc;

use super::Connection;
use crate::proto::tcp::{Closer, PeerEnd};
use crate::sys::{clock, lock};

/// How far a connection has got that ends without the kernel.
#[derive(Clone, Copy)]
pub struct Closing {
    pub peer: PeerEnd,
    pub unacknowledged: usize,
    /// The peer has acknowledged our FIN.
    pub is_delivered: bool,
}

impl Connection {
    /// Called before [`Self::start`].
    pub fn take_endings_on(&self) {
        lock(&self.state).closer = Some(Closer::default());
    }

    /// Undoes that, and says whether it could.
    pub fn leave_endings_to_kernel(&self) -> bool {
        (lock(&self.state).closer.take_if(|it| !it.has_begun())).is_some()
    }

    /// Has a FIN follow what is written.
    pub fn finish(self: &Arc<Self>) {
        let (mut guard, now) = (lock(&self.state), clock::monotonic());
        let state = &mut *guard;
        if let Some((closer, engine)) = state.closer.as_mut().zip(state.engine.as_mut()) {
            closer.finish(engine, now);
        }
        drop(guard);
        self.ring.transmit(self, now);
    }

    pub fn closing(&self) -> Option<Closing> {
        let state = lock(&self.state);
        let (closer, engine) = state.closer.as_ref().zip(state.engine.as_ref())?;
        Some(Closing {
            peer: closer.peer(),
            unacknowledged: engine.outgoing_len(),
            is_delivered: closer.is_delivered(engine),
        })
    }
}
