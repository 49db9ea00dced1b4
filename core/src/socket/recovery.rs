//! What becomes of flows after a panic of ours. The process borrows nothing more.

use std::mem;

use super::borrow::Stage;
use super::nic_stream;
use super::state::Socket;
use super::table::SOCKETS;
use crate::ring::nic;
use crate::stats::Reason;
use crate::sys::panic;

/// Whatever went wrong may be in a ring that they share.
pub(super) fn give_all_back() {
    for mut socket in SOCKETS.each() {
        let handle = socket.handle();
        if !panic::survives(move || socket.give_back(Reason::InternalError)) {
            // Locking it again distrusts it.
            drop(handle.lock());
        }
    }
    // A rule that its socket had yet to record, or had just forgotten, would take frames for good.
    nic::shut_down_all(Reason::InternalError);
}

impl Socket {
    /// Called before any further use of a socket that was locked during a panic. If a ring had its
    /// bytes, nobody knows how many have moved.
    #[cold]
    pub(super) fn distrust(&mut self) {
        if !self.is_borrowed() {
            return;
        }
        self.pinned.get_or_insert(Reason::InternalError);
        if !panic::survives(|| self.abort(Reason::InternalError)) {
            panic::survives(|| self.restore_registrations());
            mem::forget(mem::replace(&mut self.stage, Stage::OnKernel));
            mem::forget(self.datagrams.take());
        }
        if self.is_stream() {
            nic_stream::reset_if_orphaned(self.kernel());
            self.report_reset();
        }
    }
}
