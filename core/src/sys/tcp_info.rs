//! What the kernel tells of a TCP connection.

use zerocopy::{FromBytes, IntoBytes};

pub(super) const ESTABLISHED: u8 = 1;
const TIMESTAMPS: u8 = 1;
const SACK: u8 = 2;
const ECN: u8 = 8;
const SYN_DATA: u8 = 32;
const MICROSECOND_TIMESTAMPS: u8 = 64;

/// The start of `struct tcp_info`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct TcpInfo {
    state: u8,
    _congestion_state: u8,
    timeouts: u8,
    _probes: [u8; 2],
    options: u8,
    window_scales: u8,
    _flags: u8,
    _timers: [u32; 2],
    pub mss: u32,
    _receive_mss: u32,
    unacknowledged_segments: u32,
    _queues_and_times: [u32; 8],
    pub path_mtu: u32,
    _receive_threshold: u32,
    /// In microseconds.
    pub rtt: u32,
    pub rtt_variance: u32,
    pub slow_start_threshold: u32,
    pub congestion_window: u32,
    pub advertised_mss: u32,
    _estimates: [u32; 8],
    pub bytes_acked: u64,
    pub bytes_received: u64,
    pub segments_sent: u32,
    pub segments_received: u32,
}

impl TcpInfo {
    pub fn is_established(&self) -> bool {
        self.state == ESTABLISHED
    }

    /// Data in a SYN shifts the byte totals.
    pub fn used_fast_open(&self) -> bool {
        self.options & SYN_DATA != 0
    }

    pub fn has_timestamps(&self) -> bool {
        self.options & TIMESTAMPS != 0
    }

    pub fn has_sack(&self) -> bool {
        self.options & SACK != 0
    }

    /// Whether the handshake settled on something that only the kernel's TCP does.
    pub fn has_rare_options(&self) -> bool {
        self.options & (ECN | MICROSECOND_TIMESTAMPS) != 0
    }

    pub fn is_timing_out(&self) -> bool {
        self.timeouts > 0
    }

    pub fn is_congestion_window_full(&self) -> bool {
        self.unacknowledged_segments >= self.congestion_window
    }

    /// The peer's, and ours.
    pub fn window_scales(&self) -> [u8; 2] {
        [self.window_scales & 0xf, self.window_scales >> 4]
    }

    pub(super) fn received_fin(&self) -> bool {
        const FIN_WAIT_1: u8 = 4;
        const FIN_WAIT_2: u8 = 5;
        !self.is_established() && !matches!(self.state, FIN_WAIT_1 | FIN_WAIT_2)
    }
}
