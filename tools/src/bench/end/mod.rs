//! One end of a workload: an ordinary socket program that knows nothing of the library.
//!
//! Each end prints one line of JSON: the server its port, and the client its measurement.

mod cost;
pub mod floor;
mod many;
mod measure;
mod order;
mod overhead;
mod payload;
mod serving;
mod socket;
mod terms;
mod transport;

use std::io::{self, Read, Write};
use std::os::fd::RawFd;
use std::time::Duration;
use std::{env, hint};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::plan::{BLOCK_BYTES, Case, MESSAGE_BYTES, Workload};
use floor::{ByteQueue, Mailbox};
pub use measure::Measurement;
use payload::Payload;
use serving::{echo, reply, until_hang_up};
use socket::{Epoll, Polled};
pub use terms::{Idle, Link, Role, Server, Timing};
use transport::Transport;

const TRICKLE_GAP: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pub case: Case,
    pub link: Link,
    pub role: Role,
}

impl Job {
    /// Carries the job to an end, which keeps its command line short in `accel stats`.
    pub const VARIABLE: &str = "SOCKACCEL_BENCH_JOB";

    pub fn from_environment() -> Result<Self> {
        let job = env::var(Self::VARIABLE).context("only `accel bench` starts this subcommand")?;
        Ok(serde_json::from_str(&job)?)
    }

    pub fn run(self) -> Result<()> {
        let has_many = self.case.workload.has_many_connections();
        let load = self.case.load.unwrap_or(0);
        match (self.link, self.case.workload, self.role) {
            (.., Role::Hog) => loop {
                hint::black_box(());
            },
            (Link::Memory(fd, idle), ..) => self.run_on_memory(fd, idle),
            (_, Workload::Order, Role::Server) => order::serve(),
            (link, Workload::Order, Role::Client(server, timing)) => {
                let (measurement, _socket) = order::send(server, link, timing.duration)?;
                report_and_linger(&measurement)
            }
            (_, Workload::Connect, Role::Server) => {
                let listener = transport::listen()?;
                until_hang_up(|| echo(&mut listener.accept()?.0))
            }
            (_, Workload::Connect, Role::Client(server, timing)) => {
                request_by_connection(server, timing)
            }
            (_, workload, Role::Server) if load > 0 => cost::serve(workload, load),
            (_, workload, Role::Client(server, timing)) if load > 0 => {
                let (measurement, _connections) = cost::measure(workload, load, server, timing)?;
                report_and_linger(&measurement)
            }
            (.., Role::Server) if has_many => many::serve(self.case.connections),
            (.., Role::Client(server, timing)) if has_many => {
                let (measurement, _connections) = many::request(self.case, server, timing)?;
                report_and_linger(&measurement)
            }
            (.., Role::Server) => self.run_on_socket(self.transport().accept()?),
            (.., Role::Client(server, _)) => self.run_on_socket(self.transport().connect(server)?),
        }
    }

    fn transport(self) -> Transport {
        match (self.link, self.case.workload) {
            (Link::Unix, _) => Transport::Unix,
            (_, Workload::Udp) => Transport::Udp,
            _ => Transport::Tcp {
                no_delay: self.stream_message_bytes().is_none(),
            },
        }
    }

    fn run_on_memory(self, fd: RawFd, idle: Idle) -> Result<()> {
        let memory = floor::map(fd)?;
        if let Role::Server = self.role {
            // Ready, though on no port.
            reply(&0)?;
        }
        match self.stream_message_bytes() {
            Some(_) => self.run_on(&mut ByteQueue::new(memory, idle)),
            None => self.run_on(&mut Mailbox::new(memory, self.role, idle)),
        }
    }

    fn run_on_socket(self, mut socket: Socket) -> Result<()> {
        let epoll =
            matches!(self.case.workload, Workload::Epoll | Workload::EpollCrowd).then(Epoll::new);
        match (epoll.transpose()?, self.link) {
            (epoll, Link::Spinning(idle)) => {
                self.run_to_end(&mut Polled::new(socket, epoll, Some(idle))?)
            }
            (None, _) => self.run_to_end(&mut socket),
            (epoll, _) => self.run_to_end(&mut Polled::new(socket, epoll, None)?),
        }
    }

    fn run_to_end(self, socket: &mut (impl Read + Write)) -> Result<()> {
        self.run_on(socket)?;
        // An empty datagram reads as the end of a stream does.
        if let (Transport::Udp, Role::Client(..)) = (self.transport(), self.role) {
            _ = socket.write(&[])?;
        }
        Ok(())
    }

    /// A stream runs from server to client, so that the clock counts what has arrived.
    fn run_on(self, link: &mut (impl Read + Write)) -> Result<()> {
        let Role::Client(server, timing) = self.role else {
            let Some(mut payload) = self.stream_message_bytes().map(Payload::new) else {
                return until_hang_up(|| echo(link));
            };
            return until_hang_up(|| link.write_all(payload.stamp_next()));
        };
        let unit = self.case.workload.unit();
        report_and_linger(&match (self.case.workload, self.stream_message_bytes()) {
            (_, Some(bytes)) => measure::stream(link, bytes, unit, (server, timing))?,
            (Workload::Idle, _) => overhead::cpu_share(link, server, timing, timing.duration)?,
            (Workload::Trickle, _) => overhead::cpu_share(link, server, timing, TRICKLE_GAP)?,
            (Workload::Pipe, _) => overhead::pipe_read(timing.duration)?,
            _ => measure::round_trips(unit, (server, timing), 1, |request, response| {
                link.write_all(request)?;
                link.read_exact(response)
            })?,
        })
    }

    fn stream_message_bytes(self) -> Option<usize> {
        match self.case.workload {
            Workload::OneWay => Some(MESSAGE_BYTES),
            Workload::Bulk => Some(BLOCK_BYTES),
            _ => None,
        }
    }
}

fn request_by_connection(server: Server, timing: Timing) -> Result<()> {
    let connect = || Transport::Tcp { no_delay: false }.connect(server);
    let unit = Workload::Connect.unit();
    let measurement = measure::round_trips(unit, (server, timing), 1, |request, response| {
        let mut stream = connect()?;
        stream.write_all(request)?;
        stream.read_exact(response)?;
        // The server closes first, or TIME_WAIT would use up the client's ports.
        match stream.read(&mut [0])? {
            0 => Ok(()),
            _ => Err(io::Error::other("bytes arrived after the response")),
        }
    })?;
    // A connection without a request ends the server.
    connect()?;
    report_and_linger(&measurement)
}

/// Keeps the flow open for as long as the parent wants to look at it.
fn report_and_linger(measurement: &Measurement) -> Result<()> {
    reply(measurement)?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
