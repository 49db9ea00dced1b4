//! A registration that goes back to the kernel has an edge for whatever is ready. If that has been
//! reported already, the edge is an **echo**, and is dropped.

use std::os::fd::RawFd;

use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{ANY, EpollEvent, Events};

/// A TCP socket has had no event for as long as this stays the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Snapshot {
    inode: u64,
    progress: [u64; 2],
    pub events: Events,
}

impl Snapshot {
    pub fn of(kernel: KernelSocket) -> Option<Self> {
        let info = kernel.tcp_info().ok()?;
        Some(Self {
            inode: kernel.inode().ok()?,
            progress: [info.bytes_received, info.bytes_acked],
            events: kernel.events(ANY),
        })
    }
}

pub(super) struct Echo {
    pub fd: RawFd,
    pub data: u64,
    /// From just before the last report.
    pub reported: Snapshot,
}

impl Echo {
    pub fn is(&self, event: EpollEvent) -> bool {
        ({ event.u64 }) == self.data && Snapshot::of(KernelSocket(self.fd)) == Some(self.reported)
    }
}
