//! Many TCP connections in one epoll set, of which few are active.

use std::fs;
use std::io::{self, Read, Write};
use std::ops::Range;

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use socket2::Socket;

use super::measure::{self, Measurement, counting_segments};
use super::serving::{echo, until_hang_up};
use super::socket::Epoll;
use super::transport::{Transport, listen, tcp_socket};
use super::{Server, Timing};
use crate::bench::plan::{ACTIVE_CONNECTIONS, Case, Extra, MESSAGE_BYTES, Workload};
use crate::bench::status;

/// Enough for a connection to be borrowed.
pub const OPENING_ROUND_TRIPS: usize = 48;
/// Well within the listener's backlog.
const OPENED_AT_ONCE: usize = 20;

pub fn make_room_for(count: usize) -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    let needed = 2 * count as u64;
    ensure!(
        limit.maximum.is_none_or(|most| most >= needed),
        "{count} connections need a limit of {needed} open files (ulimit -Hn)"
    );
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

struct Connections {
    sockets: Vec<Socket>,
    epoll: Epoll,
}

impl Connections {
    fn with_room_for(count: usize) -> Result<Self> {
        make_room_for(count)?;
        Ok(Self {
            sockets: Vec::with_capacity(count),
            epoll: Epoll::new()?,
        })
    }

    fn add(&mut self, socket: Socket) -> io::Result<()> {
        self.epoll.add(&socket, self.sockets.len())?;
        self.sockets.push(socket);
        Ok(())
    }

    fn echo_ready(&mut self) -> io::Result<usize> {
        let mut echoed = 0;
        for index in self.epoll.wait(true)? {
            echo(&mut self.sockets[index])?;
            echoed += 1;
        }
        Ok(echoed)
    }

    /// Sends `request` on each of `active`, and checks the echoes. `response` gets the last.
    fn exchange(
        &mut self,
        active: Range<usize>,
        request: &[u8],
        response: &mut [u8],
    ) -> io::Result<()> {
        let mut awaited = active.len();
        for socket in &mut self.sockets[active] {
            socket.write_all(request)?;
        }
        while awaited > 0 {
            for index in self.epoll.wait(true)? {
                self.sockets[index].read_exact(response)?;
                if response != request {
                    return Err(io::Error::other("an echo arrived damaged"));
                }
                awaited -= 1;
            }
        }
        Ok(())
    }

    fn connect(&mut self, count: usize, server: Server) -> io::Result<()> {
        for group in groups(count) {
            for _ in group.clone() {
                self.add(Transport::Tcp { no_delay: true }.connect(server)?)?;
            }
            (0..OPENING_ROUND_TRIPS).try_for_each(|_| self.ping(group.clone()))?;
        }
        Ok(())
    }

    fn ping(&mut self, active: Range<usize>) -> io::Result<()> {
        self.exchange(active, &[1; MESSAGE_BYTES], &mut [0; MESSAGE_BYTES])
    }
}

fn groups(count: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..count).step_by(OPENED_AT_ONCE);
    starts.map(move |start| start..count.min(start + OPENED_AT_ONCE))
}

pub fn serve(count: usize) -> Result<()> {
    let mut all = Connections::with_room_for(count)?;
    let listener = listen()?;
    for group in groups(count) {
        for _ in group.clone() {
            all.add(tcp_socket(listener.accept()?.0, true)?)?;
        }
        let mut echoed = 0;
        while echoed < group.len() * OPENING_ROUND_TRIPS {
            echoed += all.echo_ready()?;
        }
    }
    until_hang_up(|| all.echo_ready())
}

/// Blocking connections to [`serve`], each of which has been busy.
pub fn open(count: usize, server: Server) -> Result<Vec<Socket>> {
    let mut all = Connections::with_room_for(count)?;
    all.connect(count, server)?;
    (all.sockets.iter()).try_for_each(|socket| socket.set_nonblocking(false))?;
    Ok(all.sockets)
}

/// Also returns the connections, which have to outlive the report.
pub fn request(case: Case, server: Server, timing: Timing) -> Result<(Measurement, impl Sized)> {
    let count = case.connections;
    let mut all = Connections::with_room_for(count)?;
    let resident_before = status::own_resident_kib()?;
    all.connect(count, server)?;
    let active = match case.workload {
        Workload::Scale => count.min(ACTIVE_CONNECTIONS),
        _ => 1,
    };
    let mut measurement = measure::round_trips(
        case.workload.unit(),
        (server, timing),
        active,
        |request, response| all.exchange(0..active, request, response),
    )?;
    let ((), segments) = counting_segments(|| Ok(groups(count).try_for_each(|g| all.ping(g))?))?;
    let resident = status::own_resident_kib()? - resident_before;
    let descriptors = fs::read_dir("/proc/self/fd")?.count() - count;
    let on_kernel = (50.0 * segments / count as f64).min(100.0);
    measurement.extras.extend([
        (Extra::KibPerConnection, resident / count as f64),
        (Extra::OtherDescriptors, descriptors as f64),
        (Extra::PercentOnKernel, on_kernel),
    ]);
    Ok((measurement, all))
}
