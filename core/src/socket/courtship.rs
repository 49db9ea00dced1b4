//! A pairing that is moved on by the program's own sends and receives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::FlowSink;
use crate::proto::FlowKey;
use crate::ring::local::{Pairing, Progress};
use crate::ring::{Channel, rdma};
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;

/// The most data calls between two looks at a pairing.
pub const LONGEST_GAP: u32 = 32;
/// A pairing ends after this long, provided that it has been looked at this often.
const PAIRING_TIME: Duration = Duration::from_secs(1);
const PAIRING_LOOKS: u32 = 16;

enum Suit {
    Local(Pairing),
    Rdma(rdma::Pairing),
}

pub(super) struct Courtship {
    pub key: FlowKey,
    pub sink: Arc<FlowSink>,
    pairing: Suit,
    started: Instant,
    looks: u32,
    calls_to_skip: u32,
    /// Why the flow is still on the kernel.
    pub reason: Reason,
}

impl Courtship {
    pub fn start(
        socket: KernelSocket,
        key: FlowKey,
        capacity: usize,
        sink: Arc<FlowSink>,
    ) -> Result<Self, Reason> {
        let pairing = Pairing::start(socket, key, capacity, sink.clone())
            .map_err(|refusal| refusal.reason)?;
        Ok(Self::new(Suit::Local(pairing), key, sink))
    }

    /// It shows `reason` until it is over.
    pub fn over_rdma(
        pairing: rdma::Pairing,
        key: FlowKey,
        sink: Arc<FlowSink>,
        reason: Reason,
    ) -> Self {
        Self {
            reason,
            ..Self::new(Suit::Rdma(pairing), key, sink)
        }
    }

    fn new(pairing: Suit, key: FlowKey, sink: Arc<FlowSink>) -> Self {
        Self {
            pairing,
            key,
            sink,
            started: Instant::now(),
            looks: 0,
            calls_to_skip: 0,
            reason: Reason::Pairing,
        }
    }

    pub fn is_over_rdma(&self) -> bool {
        matches!(self.pairing, Suit::Rdma(_))
    }

    /// Counts a data call, unless it is one that has to look at the pairing.
    #[inline]
    pub fn skips_call(&mut self) -> bool {
        let skips = self.calls_to_skip > 0;
        self.calls_to_skip -= u32::from(skips);
        skips
    }

    /// Called for each data call. Gives the channel once there is one.
    pub fn advance(&mut self) -> Result<Option<Channel>, Reason> {
        if self.skips_call() {
            return Ok(None);
        }
        let pairing = match &self.pairing {
            Suit::Local(pairing) => pairing,
            Suit::Rdma(pairing) => return pairing.advance().map_err(|refusal| refusal.reason),
        };
        self.reason = match pairing.advance().map_err(|refusal| refusal.reason)? {
            Progress::Paired(channel) => return Ok(Some(channel)),
            Progress::Unanswered => Reason::PeerNotAccelerated,
            Progress::Underway => Reason::Pairing,
        };
        self.looks += 1;
        if self.looks > PAIRING_LOOKS && self.started.elapsed() > PAIRING_TIME {
            return Err(Reason::PeerNotAccelerated);
        }
        self.calls_to_skip = (self.looks / 8).min(LONGEST_GAP);
        Ok(None)
    }
}
