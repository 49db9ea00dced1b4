//! What an engine is made from, and what it reports.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::time::MILLISECOND;
use super::{Micros, Wrapped};

/// What the handshake settled, and what the kernel has learned of the path since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The largest payload of a segment whose only option is the timestamp, if that is on.
    pub mss: u16,
    /// The payload of the peer's full segments.
    pub receive_mss: u16,
    /// Applies to the windows that the peer advertises.
    pub send_scale: u8,
    pub receive_scale: u8,
    pub sack: bool,
    /// In bytes of payload.
    pub send_buffer: usize,
    pub receive_buffer: usize,
    /// Zero if it has not been measured.
    pub rtt: Micros,
    pub rtt_variance: Micros,
    /// In segments.
    pub congestion_window: u32,
    pub slow_start_threshold: u32,
}

/// Linux's `struct tcp_repair_window`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
    pub snd_wl1: u32,
    pub snd_wnd: u32,
    pub max_window: u32,
    pub rcv_wnd: u32,
    pub rcv_wup: u32,
}

/// A connection on its way between the kernel and an engine. It holds no out-of-order data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub send_unacknowledged: u32,
    /// The bytes from `send_unacknowledged` on.
    pub outgoing: Vec<u8>,
    /// How many of them have ever been sent.
    pub sent: usize,
    pub receive_next: u32,
    /// The bytes that end at `receive_next`.
    pub unread: Vec<u8>,
    pub window: Window,
    /// Our clock of milliseconds, if timestamps are on.
    pub timestamp: Option<u32>,
}

/// What the kernel would need to go on with a connection, without a copy.
#[derive(Clone, Copy, Debug)]
pub struct Standing<'a> {
    pub send_unacknowledged: u32,
    pub outgoing: Wrapped<'a>,
    /// The end of all that has ever been sent.
    pub send_next: u32,
    pub receive_next: u32,
    pub unread: Wrapped<'a>,
    pub window: Window,
}

impl Snapshot {
    pub fn standing(&self) -> Standing<'_> {
        Standing {
            send_unacknowledged: self.send_unacknowledged,
            outgoing: Wrapped::new(&self.outgoing, 0, self.outgoing.len()),
            send_next: self.send_unacknowledged.wrapping_add(self.sent as u32),
            receive_next: self.receive_next,
            unread: Wrapped::new(&self.unread, 0, self.unread.len()),
            window: self.window,
        }
    }
}

/// When an engine asks for the kernel to take over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patience {
    /// Retransmission timeouts in a row.
    pub timeouts: u8,
    pub silence: Micros,
    pub when_idle: WhenIdle,
}

/// What follows the silence, if all that was written is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenIdle {
    Stop,
    Stay,
    /// Keepalive. The first probe leaves once the connection has been `idle`, which is no less than the silence.
    Probe {
        idle: Micros,
        interval: Micros,
        count: u32,
    },
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            timeouts: 3,
            silence: 2000 * MILLISECOND,
            when_idle: WhenIdle::Stop,
        }
    }
}

/// How sending fares just now. Counts are in segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    pub rtt: Micros,
    pub rtt_variance: Micros,
    pub retransmission_timeout: Micros,
    /// In a row, and the time of the first.
    pub timeouts: u8,
    pub stalled_since: Option<Micros>,
    pub unacknowledged: u32,
    pub sacked: u32,
    pub slow_start_threshold: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub no_delay: bool,
    pub cork: bool,
}

/// Why the kernel should have the connection back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    Closing,
    Reset,
    Urgent,
    Ecn,
    UnknownOption,
    Timeouts,
    Idle,
    /// Keepalive has had no answer.
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Taken,
    /// Out of the window or otherwise invalid. An ACK may be due in reply.
    Dropped,
    /// The kernel has to see this segment after the give-back. A stop cause is set.
    ForKernel,
}

/// The counts start at zero with each engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub bytes_acknowledged: u64,
    /// In order, and without the snapshot's unread ones.
    pub bytes_received: u64,
    pub segments_sent: u64,
    pub segments_received: u64,
    pub data_segments_sent: u64,
    pub data_segments_received: u64,
    pub retransmissions: u64,
    /// In segments.
    pub congestion_window: u32,
}
