//! What a socket's record comes to. Readers work it out, so that a send or a receive need not.

use super::SocketCounter::{self, *};
use super::format::{decode_route, encode_route, record};
use super::{Counter, Path, Reason};

/// Any borrow leaves a few calls on the kernel, while its directions switch.
const CALLS_OF_A_SWITCH: u64 = 16;

/// A copy of the record. Any word may hold any value, or be missing.
#[derive(Clone, Copy)]
pub struct Summary<'a>(pub &'a [u64]);

impl Summary<'_> {
    fn word(self, position: usize) -> u64 {
        self.0.get(position).copied().unwrap_or(0)
    }

    fn sum(self, counters: [SocketCounter; 2]) -> u64 {
        let [one, other] = counters.map(|it| self.word(record::COUNTERS + it.index()));
        one.saturating_add(other)
    }

    /// On a ring, and through the kernel.
    pub(super) fn bytes(self) -> [u64; 2] {
        [
            [RingBytesSent, RingBytesReceived],
            [KernelBytesSent, KernelBytesReceived],
        ]
        .map(|it| self.sum(it))
    }

    pub(super) fn recent_bytes(self) -> [u64; 2] {
        [0, 1].map(|way| self.bytes()[way].saturating_sub(self.word(record::SOCKET_OLD_BYTES[way])))
    }

    pub(super) fn kernel_calls(self) -> u64 {
        self.sum([KernelSends, KernelReceives])
    }

    /// The margin keeps an echo with one borrowed direction from flickering.
    fn is_partly_borrowed(self) -> bool {
        let [ring, kernel] = self.recent_bytes();
        decode_route(self.word(record::ROUTE)).1 == 0
            && self
                .kernel_calls()
                .saturating_sub(self.word(record::SOCKET_OLD_CALLS))
                > CALLS_OF_A_SWITCH
            && kernel > ring.saturating_add(ring / 8)
    }

    /// What carries most of its traffic now, and why if that is the kernel.
    pub fn route(self) -> u64 {
        match self.is_partly_borrowed() {
            true => encode_route(Path::Kernel, Some(Reason::PartlyBorrowed)),
            false => self.word(record::ROUTE),
        }
    }

    /// See [`record::SOCKET_OUTCOME`].
    pub fn outcome(self) -> u64 {
        let ([ring, kernel], outcome) = (self.bytes(), self.word(record::SOCKET_OUTCOME));
        let (path, reason) = decode_route(outcome);
        match Path::from_code(path).filter(|&path| path != Path::Kernel) {
            Some(path) if self.is_partly_borrowed() => {
                encode_route(path, Some(Reason::PartlyBorrowed))
            }
            // That is also how a flow ends when its peer closes first.
            Some(path) if reason == Reason::PeerGaveBack as u16 && ring >= kernel => {
                encode_route(path, None)
            }
            _ => outcome,
        }
    }

    /// The code of a reason, and the bytes through the kernel that the header lacks under it.
    pub(super) fn unbooked(self) -> (usize, u64) {
        let reason = match decode_route(self.word(record::ROUTE)).1 {
            0 => Reason::PartlyBorrowed as u16,
            reason => reason,
        };
        (
            reason.into(),
            self.bytes()[1].saturating_sub(self.word(record::SOCKET_BOOKED)),
        )
    }
}
