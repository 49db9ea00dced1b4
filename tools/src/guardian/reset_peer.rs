//! Resetting a connection that cannot be rebuilt, and whose sequence numbers nobody knows.
//!
//! A peer accepts only a reset with the exact number. But it answers a segment outside its window
//! with an ACK that holds that number, and our kernel, having no socket, answers that with the
//! exact reset. The segment has no data and no FIN, so it does no harm if it does hit the window.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{SendFlags, SocketFlags, SocketType, ipproto};

use sockaccel_core::guardian::Connection;
use sockaccel_core::proto::Framing;
use sockaccel_core::proto::tcp::{Flags, Header, SegmentTemplate, Timestamps, Transmit};
use sockaccel_core::sys::kernel_socket::{KernelSocket, OptionName};
use sockaccel_core::sys::{Result, address};

/// Milliseconds after the death. The first leaves time for the process's steering rules to go.
/// Linux answers once in 500 ms, so the last two make up for an early answer that was lost.
const ROUNDS: [u64; 5] = [30, 120, 300, 650, 850];

/// Beyond this, sessions wait for their turn.
pub const BACKLOG: usize = 1024;

/// What besides the addresses can choose a socket's route.
const ROUTING: [OptionName; 2] = [
    (libc::SOL_SOCKET, libc::SO_MARK),
    (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX),
];

pub struct Reset {
    local: SocketAddr,
    peer: SocketAddr,
    routing: [u32; ROUTING.len()],
    timestamp: u32,
    since: Instant,
}

impl Reset {
    pub fn new(socket: KernelSocket, connection: Connection) -> Self {
        let [local, peer] = connection.tuple().ends();
        let number = |option| socket.option(option).unwrap_or(0);
        Self {
            local,
            peer,
            routing: ROUTING.map(number),
            timestamp: number((libc::IPPROTO_TCP, libc::TCP_TIMESTAMP)),
            since: Instant::now(),
        }
    }

    fn send(&self, round: usize) -> Result<()> {
        let family = address::family(self.local.ip());
        let (kind, flags) = (SocketType::RAW, SocketFlags::CLOEXEC);
        let raw = rustix::net::socket_with(family, kind, flags, Some(ipproto::RAW))?;
        for (option, value) in ROUTING.into_iter().zip(self.routing) {
            KernelSocket(raw.as_raw_fd()).set_option(option, value)?;
        }
        let [from, to] = [self.local, self.peer].map(|end| SocketAddr::new(end.ip(), 0));
        rustix::net::bind(&raw, &from)?;
        rustix::net::sendto(&raw, &self.packet(round), SendFlags::DONTWAIT, &to).map(drop)
    }

    /// Some peers ignore a segment with an old timestamp and some one with none, so rounds take
    /// turns. No window spans the sequence numbers of two successive rounds.
    fn packet(&self, round: usize) -> Vec<u8> {
        const AHEAD_MS: u32 = 10_000;
        const TTL: u8 = 64;
        const NO_LINK: Framing = Framing {
            mac: [0; 6],
            vlan: None,
            accepts_unfinished_checksum: false,
        };
        let header = Header {
            sequence: (round as u32).wrapping_mul(0x6000_0000),
            flags: Flags::ACK,
            timestamps: (round % 2 == 1).then_some(Timestamps {
                value: self.timestamp.wrapping_add(AHEAD_MS),
                echo: 0,
            }),
            ..Header::default()
        };
        let payload = [&[][..]; 2];
        let segment = Transmit { header, payload };
        let mut template =
            SegmentTemplate::new(&NO_LINK, [0; 6], self.local, self.peer, TTL, 0, true);
        let mut frame = vec![0; template.frame_len(&segment)];
        template.write(&segment, &mut frame, false);
        frame.split_off(libc::ETH_HLEN as usize)
    }
}

pub type ResetQueue = SyncSender<Reset>;

/// The work of a thread, which ends once every queue is gone and every peer told.
pub fn deliver(announced: Receiver<Reset>) {
    // Those that wait for each round, the oldest first.
    let mut waiting: [VecDeque<Reset>; ROUNDS.len()] = Default::default();
    loop {
        if waiting[0].is_empty() {
            waiting[0].extend(announced.try_recv());
        }
        let due = |round: usize| {
            let first: &Reset = waiting[round].front()?;
            Some((first.since + Duration::from_millis(ROUNDS[round]), round))
        };
        let Some((at, round)) = (0..ROUNDS.len()).filter_map(due).min() else {
            let Ok(reset) = announced.recv() else {
                return;
            };
            waiting[0].push_back(reset);
            continue;
        };
        let pause = at.saturating_duration_since(Instant::now());
        if !pause.is_zero() {
            match announced.recv_timeout(pause) {
                Ok(reset) => waiting[0].push_back(reset),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => thread::sleep(pause),
            }
        } else if let Some(mut reset) = waiting[round].pop_front() {
            // A late round puts the others off, or the peer would answer none of them.
            reset.since += at.elapsed();
            let _ = reset.send(round);
            if let Some(next) = waiting.get_mut(round + 1) {
                next.push_back(reset);
            }
        }
    }
}
