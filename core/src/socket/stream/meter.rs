//! Our count of the bytes that pass through a stream's kernel socket.

use super::history::History;
use super::traffic::Traffic;
use crate::fd::{Direction, EachWay};
use crate::handover::Count;
use crate::proto::tcp::Micros;
use crate::socket::base::Base;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::{Errno, Result};

#[derive(Default)]
pub(super) struct Meter {
    pub on_kernel: EachWay<u64>,
    /// The kernel counts the SYN of the end that connects.
    pub has_sent_syn: bool,
    pub traffic: Traffic,
    pub history: History,
    /// The round-trip time and its variance at the last give-back. A rebuilt kernel socket has none.
    pub round_trip: (Micros, Micros),
}

impl Meter {
    /// After a give-back from a NIC ring, the count may start just below zero.
    #[inline]
    pub fn add(&mut self, direction: Direction, bytes: usize) {
        self.on_kernel[direction] = self.on_kernel[direction].wrapping_add(bytes as u64);
    }

    /// For a kernel socket that is about to be rebuilt.
    pub fn restarted(&self) -> Self {
        Self {
            has_sent_syn: self.has_sent_syn,
            history: self.history,
            round_trip: self.round_trip,
            ..Self::default()
        }
    }

    fn kernel_total(&self, kernel: KernelSocket, direction: Direction) -> Result<u64> {
        match direction {
            Direction::Receive => kernel.total_read(),
            Direction::Send => Ok((kernel.total_written()?).wrapping_sub(self.has_sent_syn.into())),
        }
    }

    pub fn adopt_kernels(&mut self, kernel: KernelSocket, direction: Direction) -> Result<()> {
        self.on_kernel[direction] = self.kernel_total(kernel, direction)?;
        Ok(())
    }

    /// Whether bytes have been written behind our back, since [`Self::compare`] agreed.
    pub fn has_missed_writes(&self, kernel: KernelSocket) -> bool {
        // A FIN counts as a byte.
        let is_open = || kernel.tcp_info().is_ok_and(|info| info.may_send());
        let total = self.kernel_total(kernel, Direction::Send);
        total.is_ok_and(|total| total != self.on_kernel[Direction::Send]) && is_open()
    }

    /// Another process may explain a difference.
    pub fn compare(&mut self, base: &Base, direction: Direction) -> Count {
        match self.kernel_total(base.kernel(), direction) {
            Err(Errno::AGAIN) => Count::NotNow,
            Ok(total) if total == self.on_kernel[direction] || base.holding().is_shared() => {
                self.on_kernel[direction] = total;
                Count::Agrees
            }
            _ => Count::Differs,
        }
    }
}
