//! One end of a workload: an ordinary socket program that knows nothing of the library.
//!
//! Each end prints one line of JSON: the server its port, and the client its measurement.

pub mod floor;
mod measure;
mod payload;
mod tcp;

use std::env;
use std::hint;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::RawFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::plan::{BLOCK_BYTES, MESSAGE_BYTES, Workload};
use floor::{ByteQueue, Mailbox};
pub use measure::Measurement;
use payload::Payload;
use tcp::{Epolled, Spinning};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pub workload: Workload,
    pub link: Link,
    pub role: Role,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Link {
    BlockingTcp,
    SpinningTcp(Idle),
    /// An inherited descriptor from [`floor::create`].
    Memory(RawFd, Idle),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Role {
    Server,
    Client { port: u16, duration: Duration },
}

/// What an end that never sleeps does between two looks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Idle {
    Spin,
    /// The other end needs this CPU.
    Yield,
}

impl Idle {
    fn pause(self) {
        match self {
            Self::Spin => hint::spin_loop(),
            Self::Yield => thread::yield_now(),
        }
    }
}

impl Job {
    /// Carries the job to an end, which keeps its command line short in `accel stats`.
    pub const VARIABLE: &str = "SOCKACCEL_BENCH_JOB";

    pub fn from_environment() -> Result<Self> {
        let job = env::var(Self::VARIABLE).context("only `accel bench` starts this subcommand")?;
        Ok(serde_json::from_str(&job)?)
    }

    pub fn run(self) -> Result<()> {
        match (self.link, self.workload, self.role) {
            (Link::Memory(fd, idle), ..) => self.run_on_memory(fd, idle),
            (_, Workload::Connect, Role::Server) => serve_connections(),
            (_, Workload::Connect, Role::Client { port, duration }) => {
                request_by_connection(port, duration)
            }
            (.., Role::Server) => self.run_on_tcp(listen()?.accept()?.0),
            (.., Role::Client { port, .. }) => self.run_on_tcp(connect(port)?),
        }
    }

    fn run_on_memory(self, fd: RawFd, idle: Idle) -> Result<()> {
        let memory = floor::map(fd)?;
        if let Role::Server = self.role {
            // Ready, though on no port.
            reply(&0)?;
        }
        match self.stream_message_bytes() {
            Some(_) => self.run_on(ByteQueue::new(memory, idle)),
            None => self.run_on(Mailbox::new(memory, self.role, idle)),
        }
    }

    fn run_on_tcp(self, stream: TcpStream) -> Result<()> {
        // Nagle's batching is the kernel's best case for a stream, and of no use to a round trip.
        stream.set_nodelay(self.stream_message_bytes().is_none())?;
        match (self.workload, self.link) {
            (Workload::Epoll, Link::SpinningTcp(idle)) => {
                self.run_on(Epolled::new(stream, Some(idle))?)
            }
            (Workload::Epoll, _) => self.run_on(Epolled::new(stream, None)?),
            (_, Link::SpinningTcp(idle)) => self.run_on(Spinning::new(stream, idle)?),
            _ => self.run_on(stream),
        }
    }

    /// A stream runs from server to client, so that the clock counts what has arrived.
    fn run_on(self, mut link: impl Read + Write) -> Result<()> {
        let Role::Client { duration, .. } = self.role else {
            return until_hang_up(match self.stream_message_bytes() {
                Some(bytes) => send_stream(&mut link, bytes),
                None => echo_all(&mut link),
            });
        };
        let unit = self.workload.unit();
        report_and_linger(match self.stream_message_bytes() {
            Some(bytes) => measure::stream(&mut link, bytes, unit, duration)?,
            None => measure::round_trips(duration, |request, response| {
                link.write_all(request)?;
                link.read_exact(response)
            })?,
        })
    }

    fn stream_message_bytes(self) -> Option<usize> {
        match self.workload {
            Workload::OneWay => Some(MESSAGE_BYTES),
            Workload::Bulk => Some(BLOCK_BYTES),
            Workload::RoundTrip | Workload::Epoll | Workload::Connect => None,
        }
    }
}

fn listen() -> Result<TcpListener> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on 127.0.0.1")?;
    reply(&listener.local_addr()?.port())?;
    Ok(listener)
}

fn connect(port: u16) -> io::Result<TcpStream> {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port))
}

fn echo(link: &mut (impl Read + Write)) -> io::Result<()> {
    let mut message = [0; MESSAGE_BYTES];
    link.read_exact(&mut message)?;
    link.write_all(&message)
}

fn echo_all(link: &mut (impl Read + Write)) -> io::Error {
    loop {
        if let Err(error) = echo(link) {
            return error;
        }
    }
}

fn send_stream(link: &mut impl Write, message_bytes: usize) -> io::Error {
    let mut payload = Payload::new(message_bytes);
    loop {
        if let Err(error) = link.write_all(payload.stamp_next()) {
            return error;
        }
    }
}

/// A server works until its first error, which should be the client hanging up.
fn until_hang_up(error: io::Error) -> Result<()> {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error.into()),
    }
}

fn serve_connections() -> Result<()> {
    let listener = listen()?;
    loop {
        if let Err(error) = echo(&mut listener.accept()?.0) {
            return until_hang_up(error);
        }
    }
}

fn request_by_connection(port: u16, duration: Duration) -> Result<()> {
    let measurement = measure::round_trips(duration, |request, response| {
        let mut stream = connect(port)?;
        stream.write_all(request)?;
        stream.read_exact(response)?;
        // The server closes first, or TIME_WAIT would use up the client's ports.
        match stream.read(&mut [0])? {
            0 => Ok(()),
            _ => Err(io::Error::other("bytes arrived after the response")),
        }
    })?;
    // A connection without a request ends the server.
    connect(port)?;
    report_and_linger(measurement)
}

/// Keeps the flow open for as long as the parent wants to look at it.
fn report_and_linger(measurement: Measurement) -> Result<()> {
    reply(&measurement)?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

fn reply(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}
