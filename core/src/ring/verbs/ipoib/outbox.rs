//! Addressing the sends of a UD queue pair.

use std::sync::Arc;

use super::directory::{Directory, Number};
use super::resolver::Target;
use crate::proto::ipoib;
use crate::ring::verbs::bindings as c;

pub struct Outbox {
    directory: Arc<Directory>,
    /// The last target, and the directory's revision then. Most sends go where the last one did.
    last: Option<((Number, u64), Arc<Target>)>,
    /// For each place in the send queue, since a device may read a handle until the send has ended.
    held: Vec<Option<Arc<Target>>>,
    queue_key: u32,
}

impl Outbox {
    pub(super) fn new(directory: Arc<Directory>, depth: u32, queue_key: u32) -> Self {
        Self {
            directory,
            last: None,
            held: vec![None; depth as usize],
            queue_key,
        }
    }

    /// Turns a frame into a packet and says where that starts, or `None` if it has nowhere to go.
    /// The last send from `place` has ended.
    #[inline]
    pub fn address(
        &mut self,
        place: usize,
        frame: &mut [u8],
        request: &mut c::ibv_send_wr,
    ) -> Option<usize> {
        let wanted = (ipoib::to_packet(frame)?, self.directory.revision());
        if self.last.as_ref().is_none_or(|(known, _)| *known != wanted) {
            self.last = Some((wanted, self.directory.target(wanted.0)?));
        }
        let ((_, target), held) = (self.last.as_ref()?, &mut self.held[place]);
        if !held.as_ref().is_some_and(|held| Arc::ptr_eq(held, target)) {
            *held = Some(Arc::clone(target));
        }
        request.wr.ud.ah = target.handle.as_ptr();
        request.wr.ud.remote_qpn = target.qpn;
        request.wr.ud.remote_qkey = self.queue_key;
        Some(ipoib::SHRINKAGE)
    }

    /// For a queue pair that has stopped.
    pub(super) fn clear(&mut self) {
        self.last = None;
        self.held.fill(None);
    }
}
