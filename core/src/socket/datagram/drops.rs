//! The count of drops that SO_RXQ_OVFL reports. The kernel's lacks those of the rings, and has every
//! datagram that our filter has moved.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::kernel_socket::{KernelSocket, OptionName};

pub const REPORT_DROPS: OptionName = (libc::SOL_SOCKET, libc::SO_RXQ_OVFL);

/// The counts wrap.
#[derive(Default)]
pub struct Drops {
    pub are_reported: bool,
    /// Those that came before a datagram which has been read, or from a source that is gone.
    on_rings: u32,
    on_kernel: u32,
    /// How many datagrams the filter has sent to a ring.
    pub diverted: Option<Arc<AtomicU32>>,
}

impl Drops {
    pub fn diverted(&self) -> u32 {
        self.diverted
            .as_ref()
            .map_or(0, |count| count.load(Relaxed))
    }

    /// Whether the kernel's own report would be wrong.
    #[inline]
    pub fn need_amending(&self) -> bool {
        self.are_reported && (self.on_rings != 0 || self.diverted.is_some())
    }

    pub fn add(&mut self, on_ring: u64) {
        self.on_rings = self.on_rings.wrapping_add(on_ring as u32);
    }

    /// `gather` takes in what the filter has moved. It does that before the kernel counts it, so in
    /// this order no drop is ever made up.
    pub fn ask_kernel(&mut self, kernel: KernelSocket, gather: impl FnOnce()) {
        if let Ok(memory) = kernel.memory() {
            gather();
            let found = memory.drops.wrapping_sub(self.diverted());
            if found.wrapping_sub(self.on_kernel).cast_signed() > 0 {
                self.on_kernel = found;
            }
        }
    }

    pub fn total(&self) -> u32 {
        self.on_kernel.wrapping_add(self.on_rings)
    }
}
