//! The taps of `accel capture` on flows that have no frames: those of the local and rdma rings.

use super::base::Base;
use crate::capture::format::{Record, kind};
use crate::capture::{add, if_capturing};
use crate::fd::Direction;
use crate::proto::{FlowKey, Protocol};
use crate::stats::SocketCounter::{
    KernelBytesReceived, KernelBytesSent, RingBytesReceived, RingBytesSent,
};
use crate::stats::format::encode_address;
use crate::sys::buffers::Buffers;

/// Taps the first `len` bytes of `payload`, before the socket's counters have them. Of a stream,
/// `uncounted` more bytes come first.
#[inline(always)]
pub(super) fn tap(
    (base, key): (&Base, &FlowKey),
    direction: Direction,
    payload: Buffers<'_>,
    [uncounted, len]: [usize; 2],
) {
    if_capturing(move || {
        let is_sent = direction == Direction::Send;
        let mut record = Record::new(kind::DATAGRAM, is_sent);
        if key.protocol() == Protocol::Tcp {
            let Some(stats) = base.status.stats.as_ref().filter(|_| len > 0) else {
                return;
            };
            let sent = stats.get(RingBytesSent) + stats.get(KernelBytesSent);
            let received = stats.get(RingBytesReceived) + stats.get(KernelBytesReceived);
            let [ahead, behind] = match direction {
                Direction::Send => [sent, received],
                Direction::Receive => [received, sent],
            };
            record = Record {
                socket: stats.serial(),
                offset: ahead + uncounted as u64,
                reverse_offset: behind,
                ..Record::new(kind::STREAM, is_sent)
            };
        }
        record.local = encode_address(Some(key.local()));
        record.peer = encode_address(key.remote());
        add(record, Some(&base.descriptors), payload, len);
    });
}
