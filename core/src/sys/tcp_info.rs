//! What the kernel tells of a TCP connection.

use std::time::Duration;

use linux_raw_sys::net::{
    TCPI_OPT_ECN, TCPI_OPT_SACK, TCPI_OPT_SYN_DATA, TCPI_OPT_TIMESTAMPS, TCPI_OPT_USEC_TS, tcp_info,
};

use super::plain::Plain;
use crate::proto::tcp::{Engine, Gauges, Totals};

pub(super) const ESTABLISHED: u8 = 1;

/// What a connection has done that the kernel has not seen: on receiving, and on sending.
pub struct Progress {
    pub bytes: [u64; 2],
    pub idle: [Duration; 2],
    pub segments: Segments,
    /// While our engine runs the connection. The kernel's counts are then part of ours already.
    pub engine: Option<Sending>,
}

/// Segments received and sent, those with data, and those sent again.
#[derive(Clone, Copy, Default)]
pub struct Segments([u32; 5]);

impl Segments {
    fn fields(info: &mut tcp_info) -> [&mut u32; 5] {
        [
            &mut info.tcpi_segs_in,
            &mut info.tcpi_segs_out,
            &mut info.tcpi_data_segs_in,
            &mut info.tcpi_data_segs_out,
            &mut info.tcpi_total_retrans,
        ]
    }

    pub fn add(&mut self, more: Self) {
        self.0 = std::array::from_fn(|index| self.0[index].wrapping_add(more.0[index]));
    }
}

impl From<Totals> for Segments {
    fn from(it: Totals) -> Self {
        Self(
            [
                it.segments_received,
                it.segments_sent,
                it.data_segments_received,
                it.data_segments_sent,
                it.retransmissions,
            ]
            .map(|count| count as u32),
        )
    }
}

/// How an engine's sending fares.
pub struct Sending {
    gauges: Gauges,
    congestion_window: u32,
    peers_window: u32,
    unsent: u32,
}

impl Sending {
    pub fn of(engine: &Engine) -> Self {
        Self {
            gauges: engine.gauges(),
            congestion_window: engine.totals().congestion_window,
            peers_window: engine.standing().window.snd_wnd,
            unsent: engine.unsent_len() as u32,
        }
    }

    fn report(&self, info: &mut tcp_info) {
        const LOSS: u8 = 4;
        let it = &self.gauges;
        (info.tcpi_rtt, info.tcpi_rttvar) = (it.rtt as u32, it.rtt_variance as u32);
        info.tcpi_rto = it.retransmission_timeout as u32;
        (info.tcpi_retransmits, info.tcpi_backoff) = (it.timeouts, it.timeouts);
        info.tcpi_ca_state = LOSS * u8::from(it.timeouts > 0);
        (info.tcpi_unacked, info.tcpi_sacked) = (it.unacknowledged, it.sacked);
        (info.tcpi_snd_cwnd, info.tcpi_snd_ssthresh) =
            (self.congestion_window, it.slow_start_threshold);
        (info.tcpi_snd_wnd, info.tcpi_notsent_bytes) = (self.peers_window, self.unsent);
    }
}

impl Progress {
    /// Corrects as much of a `tcp_info` as the kernel has written.
    pub fn correct(&self, reported: &mut [u8]) {
        let mut info = tcp_info::zeroed();
        let len = reported.len().min(size_of::<tcp_info>());
        info.bytes_mut()[..len].copy_from_slice(&reported[..len]);
        let [received, sent] = self.bytes;
        for (count, more) in [
            (&mut info.tcpi_bytes_received, received),
            (&mut info.tcpi_bytes_acked, sent),
            (&mut info.tcpi_bytes_sent, sent),
        ] {
            *count = more.wrapping_add(if self.engine.is_some() { 0 } else { *count });
        }
        for (count, more) in Segments::fields(&mut info).into_iter().zip(self.segments.0) {
            *count = more.wrapping_add(if self.engine.is_some() { 0 } else { *count });
        }
        self.engine
            .as_ref()
            .inspect(|engine| engine.report(&mut info));
        let [received, sent] = self
            .idle
            .map(|idle| idle.as_millis().min(u32::MAX.into()) as u32);
        for (time, ours) in [
            (&mut info.tcpi_last_data_recv, received),
            (&mut info.tcpi_last_data_sent, sent),
            (&mut info.tcpi_last_ack_recv, received.min(sent)),
        ] {
            *time = ours.min(*time);
        }
        reported[..len].copy_from_slice(&info.bytes_mut()[..len]);
    }
}

#[derive(Clone, Copy)]
pub struct TcpInfo {
    all: tcp_info,
    pub mss: u32,
    pub path_mtu: u32,
    /// In microseconds.
    pub rtt: u32,
    pub rtt_variance: u32,
    pub slow_start_threshold: u32,
    pub congestion_window: u32,
    pub advertised_mss: u32,
    pub bytes_acked: u64,
    pub bytes_received: u64,
    pub segments_sent: u32,
    pub segments_received: u32,
}

impl TcpInfo {
    pub(super) fn new(all: tcp_info) -> Self {
        Self {
            all,
            mss: all.tcpi_snd_mss,
            path_mtu: all.tcpi_pmtu,
            rtt: all.tcpi_rtt,
            rtt_variance: all.tcpi_rttvar,
            slow_start_threshold: all.tcpi_snd_ssthresh,
            congestion_window: all.tcpi_snd_cwnd,
            advertised_mss: all.tcpi_advmss,
            bytes_acked: all.tcpi_bytes_acked,
            bytes_received: all.tcpi_bytes_received,
            segments_sent: all.tcpi_segs_out,
            segments_received: all.tcpi_segs_in,
        }
    }

    /// The kernel's structure may be shorter or longer than ours.
    pub(super) fn from_prefix(bytes: &[u8]) -> Self {
        let mut all = tcp_info::zeroed();
        let len = bytes.len().min(size_of_val(&all));
        all.bytes_mut()[..len].copy_from_slice(&bytes[..len]);
        Self::new(all)
    }

    fn has_any(&self, options: u32) -> bool {
        u32::from(self.all.tcpi_options) & options != 0
    }

    pub fn segments(&self) -> Segments {
        Segments(Segments::fields(&mut { self.all }).map(|count| *count))
    }

    /// As keepalive counts it.
    pub fn silence(&self) -> Duration {
        Duration::from_millis(
            self.all
                .tcpi_last_data_recv
                .min(self.all.tcpi_last_ack_recv)
                .into(),
        )
    }

    pub fn unanswered_probes(&self) -> u8 {
        self.all.tcpi_probes
    }

    pub fn is_established(&self) -> bool {
        self.all.tcpi_state == ESTABLISHED
    }

    /// Whether it has sent no FIN, and not been reset.
    pub fn may_send(&self) -> bool {
        const CLOSE_WAIT: u8 = 8;
        self.is_established() || self.all.tcpi_state == CLOSE_WAIT
    }

    /// Data in a SYN shifts the byte totals.
    pub fn used_fast_open(&self) -> bool {
        self.has_any(TCPI_OPT_SYN_DATA)
    }

    pub fn has_timestamps(&self) -> bool {
        self.has_any(TCPI_OPT_TIMESTAMPS)
    }

    pub fn has_sack(&self) -> bool {
        self.has_any(TCPI_OPT_SACK)
    }

    /// Whether the handshake settled on something that only the kernel's TCP does.
    pub fn has_rare_options(&self) -> bool {
        self.has_any(TCPI_OPT_ECN | TCPI_OPT_USEC_TS)
    }

    pub fn is_timing_out(&self) -> bool {
        self.all.tcpi_retransmits > 0
    }

    pub fn is_congestion_window_full(&self) -> bool {
        self.all.tcpi_unacked >= self.congestion_window
    }

    /// The peer's, and ours.
    pub fn window_scales(&self) -> [u8; 2] {
        [self.all.tcpi_snd_wscale(), self.all.tcpi_rcv_wscale()]
    }

    pub fn received_fin(&self) -> bool {
        const FIN_WAIT_1: u8 = 4;
        const FIN_WAIT_2: u8 = 5;
        !self.is_established() && !matches!(self.all.tcpi_state, FIN_WAIT_1 | FIN_WAIT_2)
    }
}
