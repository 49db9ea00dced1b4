//! One order after a silence, timed from the gateway's send to the exchange's receive.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::time::{ClockId, clock_gettime};
use socket2::Socket;

use super::measure::{Measurement, counting_segments};
use super::serving::{reply, until_hang_up};
use super::socket::Polled;
use super::transport::tcp_socket;
use super::{Idle, Link, Server};
use crate::bench::cable;
use crate::bench::plan::MESSAGE_BYTES;

const DUMMY: i32 = 0x400;
const DUMMY_GAP: Duration = Duration::from_millis(1);
/// The level and the name by which `sockaccel.h` waits for a ring.
const AWAIT_RING: (i32, i32) = (0x5341, 2);
const RING_PATIENCE_MS: i32 = 10_000;

fn nanoseconds() -> io::Result<u64> {
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64)
}

/// Spins, and answers each order with the time of its arrival.
pub fn serve() -> Result<()> {
    cable::lay_from_far_end()?;
    let listener = TcpListener::bind((cable::FAR_ADDRESS, 0))?;
    reply(&listener.local_addr()?.port())?;
    let mut gateway = Polled::new(
        tcp_socket(listener.accept()?.0, true)?,
        None,
        Some(Idle::Spin),
    )?;
    until_hang_up(|| {
        gateway.read_exact(&mut [0; MESSAGE_BYTES])?;
        gateway.write_all(&nanoseconds()?.to_ne_bytes())
    })
}

pub fn send(server: Server, link: Link, silence: Duration) -> Result<(Measurement, Socket)> {
    let mut socket = tcp_socket(TcpStream::connect((cable::FAR_ADDRESS, server.port))?, true)?;
    await_ring(&socket);
    // A session begins with its logon.
    time_order(&mut socket)?;
    let (microseconds, segments) = counting_segments(|| {
        keep_silent(&socket, link, silence)?;
        time_order(&mut socket)
    })?;
    let measurement = Measurement {
        value: microseconds,
        segments_per_message: Some(segments),
        ..Measurement::default()
    };
    Ok((measurement, socket))
}

/// Without the library it fails at once.
fn await_ring(socket: &Socket) {
    let ((level, name), mut limit) = (AWAIT_RING, RING_PATIENCE_MS);
    let mut len = size_of_val(&limit) as libc::socklen_t;
    // SAFETY: the value has that length.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw mut limit).cast(),
            &mut len,
        )
    };
}

fn keep_silent(mut socket: &Socket, link: Link, silence: Duration) -> Result<()> {
    let (start, mut warmed) = (Instant::now(), Instant::now());
    socket.set_nonblocking(!matches!(link, Link::Blocking))?;
    socket.set_read_timeout(Some(silence))?;
    while start.elapsed() < silence {
        let outcome = socket.read(&mut [0]).map_err(|error| error.kind());
        ensure!(outcome == Err(ErrorKind::WouldBlock), "the exchange spoke");
        if matches!(link, Link::Warming) && warmed.elapsed() >= DUMMY_GAP {
            socket.send_with_flags(&[0; MESSAGE_BYTES], DUMMY)?;
            warmed = Instant::now();
        }
    }
    Ok(())
}

/// In microseconds.
fn time_order(socket: &mut Socket) -> Result<f64> {
    let (sent, mut arrived) = (nanoseconds()?, [0; 8]);
    socket.write_all(&[1; MESSAGE_BYTES])?;
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(None)?;
    socket.read_exact(&mut arrived)?;
    let time = u64::from_ne_bytes(arrived).checked_sub(sent);
    ensure!(time.is_some(), "a dummy has reached the exchange");
    Ok(time.unwrap_or_default() as f64 / 1e3)
}
