//! The taps of `accel capture` on flows that have no frames: those of the local and rdma rings.

use std::ops::Range;

use super::state::Socket;
use crate::capture::format::{Record, kind};
use crate::capture::{add, add_bytes, if_capturing};
use crate::proto::FlowKey;
use crate::ring::Channel;
use crate::stats::SocketCounter::{
    KernelBytesReceived, KernelBytesSent, RingBytesReceived, RingBytesSent,
};
use crate::stats::format::encode_address;
use crate::sys::buffers::Buffers;

fn record_of(key: &FlowKey, kind: u32, is_sent: bool) -> Record {
    Record {
        local: encode_address(Some(key.local())),
        peer: encode_address(key.remote()),
        ..Record::new(kind, is_sent)
    }
}

impl Socket {
    /// Taps the first `len` bytes of `piece`. Before them come `uncounted` bytes that the socket's
    /// counters do not have yet.
    ///
    /// # Safety
    /// Those `len` bytes must be readable.
    #[inline(always)]
    pub(super) unsafe fn capture_sent(&self, piece: *const [u8], len: usize, uncounted: usize) {
        if_capturing(move || {
            if let Some(mut record) = self.stream_record(true).filter(|_| len > 0) {
                record.offset += uncounted as u64;
                let bytes = std::ptr::slice_from_raw_parts(piece.cast(), len);
                // SAFETY: the caller vouches for them.
                unsafe { add_bytes(record, Some(&self.descriptors), bytes) };
            }
        });
    }

    /// Taps the `filled` part of `buffers`, which the socket's counters do not have yet.
    #[inline(always)]
    pub(super) fn capture_received(&self, buffers: &Buffers<'_>, filled: Range<usize>) {
        if_capturing(move || {
            if let Some(record) = self.stream_record(false).filter(|_| !filled.is_empty()) {
                let mut payload = *buffers;
                payload.skip(filled.start);
                add(record, Some(&self.descriptors), payload, filled.len());
            }
        });
    }

    fn stream_record(&self, is_sent: bool) -> Option<Record> {
        let stats = self.stats.as_ref()?;
        let sent = stats.get(RingBytesSent) + stats.get(KernelBytesSent);
        let received = stats.get(RingBytesReceived) + stats.get(KernelBytesReceived);
        let (offset, reverse_offset) = match is_sent {
            true => (sent, received),
            false => (received, sent),
        };
        Some(Record {
            socket: stats.serial(),
            offset,
            reverse_offset,
            ..record_of(self.link()?.channel.key(), kind::STREAM, is_sent)
        })
    }

    #[inline(always)]
    pub(super) fn capture_datagram_sent(&self, key: &FlowKey, payload: Buffers<'_>) {
        if_capturing(move || {
            let record = record_of(key, kind::DATAGRAM, true);
            let len = payload.remaining();
            add(record, Some(&self.descriptors), payload, len);
        });
    }

    /// One that came through no channel has been tapped as a frame.
    ///
    /// # Safety
    /// `payload` must be readable.
    #[inline(always)]
    pub(super) unsafe fn capture_datagram_received(
        &self,
        channel: Option<&Channel>,
        payload: *const [u8],
    ) {
        if_capturing(move || {
            if let Some(channel) = channel {
                let record = record_of(channel.key(), kind::DATAGRAM, false);
                // SAFETY: the caller vouches for it.
                unsafe { add_bytes(record, Some(&self.descriptors), payload) };
            }
        });
    }
}
