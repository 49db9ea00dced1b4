//! What the library costs in processor time, where a program does not run flat out.

use std::io::{self, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};
use socket2::Socket;

use super::many::{OPENING_ROUND_TRIPS, make_room_for};
use super::measure::{Measurement, counting_cpu, counting_segments, cpu_of};
use super::serving::{echo, until_hang_up};
use super::socket::{Epoll, Polled};
use super::transport::{Transport, listen, tcp_socket};
use super::{Server, Timing};
use crate::bench::plan::{MESSAGE_BYTES, Workload};

const TCP: Transport = Transport::Tcp { no_delay: true };
const ROUND_TRIPS_OF_A_THREAD: usize = 40;
const THREAD_STACK_BYTES: usize = 256 << 10;
/// Enough for two processes to meet, and for a thread to learn how to wait.
const WARM_UP: Duration = Duration::from_millis(300);

/// The first byte of a connection's first message.
#[derive(Clone, Copy)]
enum Request {
    Echo = 1,
    /// The microseconds that the server's ended children have used.
    ChildrensTime,
    End,
}

fn round_trips(socket: &mut Socket, count: usize) -> io::Result<()> {
    (0..count).try_for_each(|_| {
        socket.write_all(&[Request::Echo as u8; MESSAGE_BYTES])?;
        socket.read_exact(&mut [0; MESSAGE_BYTES])
    })
}

fn spawn(
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> io::Result<thread::JoinHandle<Result<()>>> {
    thread::Builder::new()
        .stack_size(THREAD_STACK_BYTES)
        .spawn(work)
}

fn in_child(work: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: the program has one thread.
    match unsafe { fork()? } {
        ForkResult::Child => std::process::exit(work().is_err().into()),
        ForkResult::Parent { child } => {
            drop(work);
            Ok(waitpid(child, None).map(drop)?)
        }
    }
}

pub fn serve(workload: Workload, load: usize) -> Result<()> {
    match workload {
        Workload::Paced => return send_paced(TCP.accept()?, load),
        Workload::Fork => return super::many::serve(load),
        _ => make_room_for(load)?,
    }
    let listener = listen()?;
    Socket::from(listener.try_clone()?).listen(load.max(128) as i32)?;
    loop {
        let mut socket = tcp_socket(listener.accept()?.0, true)?;
        let mut first = [0; MESSAGE_BYTES];
        socket.read_exact(&mut first)?;
        if first[0] == Request::End as u8 {
            return Ok(());
        } else if first[0] == Request::ChildrensTime as u8 {
            let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
            let used = (usage.user_time() + usage.system_time()).num_microseconds();
            socket.write_all(&used.to_ne_bytes())?;
            continue;
        }
        let mut answer = move || {
            socket.write_all(&first)?;
            until_hang_up(|| echo(&mut socket))
        };
        match workload {
            Workload::Requests => answer()?,
            Workload::Forking => in_child(answer)?,
            _ => drop(spawn(answer)?),
        }
    }
}

fn ask(server: Server, request: Request) -> io::Result<Socket> {
    let mut socket = TCP.connect(server)?;
    socket.write_all(&[request as u8; MESSAGE_BYTES])?;
    Ok(socket)
}

/// Repeats `step`, and says how often.
fn repeat_for(duration: Duration, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let (deadline, mut count) = (Instant::now() + duration, 0.0);
    while count == 0.0 || Instant::now() < deadline {
        step()?;
        count += 1.0;
    }
    Ok(count)
}

/// Also returns the connections, which have to outlive the report.
pub fn measure(
    workload: Workload,
    load: usize,
    server: Server,
    timing: Timing,
) -> Result<(Measurement, Vec<Socket>)> {
    make_room_for(load.min(1000))?;
    let (duration, mut kept) = (timing.duration, Vec::new());
    let (value, messages, segments) = match workload {
        Workload::Paced => receive_paced(server, duration)?,
        Workload::Fork => {
            kept = super::many::open(load, server)?;
            fork_for(duration, &mut kept)?
        }
        Workload::SilentThreads => {
            for _ in 0..load {
                let mut socket = TCP.connect(server)?;
                round_trips(&mut socket, OPENING_ROUND_TRIPS)?;
                kept.push(socket);
            }
            stay_silent(server, duration, &mut kept)?
        }
        Workload::Threads => run_threads(server, load)?,
        _ => make_connections(server, duration, load)?,
    };
    if !matches!(workload, Workload::Paced | Workload::Fork) {
        ask(server, Request::End)?;
    }
    let measurement = Measurement {
        value,
        segments_per_message: Some(segments / messages),
        ..Measurement::default()
    };
    Ok((measurement, kept))
}

/// The figure, with some messages and the kernel's segments for them.
type Outcome = (f64, f64, f64);

fn make_connections(server: Server, duration: Duration, requests: usize) -> Result<Outcome> {
    let connection = || Ok(round_trips(&mut TCP.connect(server)?, requests)?);
    let childrens_time = || {
        let mut answer = [0; size_of::<i64>()];
        ask(server, Request::ChildrensTime)?.read_exact(&mut answer)?;
        anyhow::Ok(i64::from_ne_bytes(answer) as f64)
    };
    repeat_for(WARM_UP, connection)?;
    let before = childrens_time()?;
    let timed = || counting_segments(|| repeat_for(duration, connection));
    let ((count, segments), cpu) = counting_cpu(server, timed)?;
    let cpu = cpu + childrens_time()? - before;
    Ok((cpu / count, 2.0 * count * requests as f64, segments))
}

fn run_threads(server: Server, count: usize) -> Result<Outcome> {
    let client = move || {
        Ok(round_trips(
            &mut TCP.connect(server)?,
            ROUND_TRIPS_OF_A_THREAD,
        )?)
    };
    let run = || {
        let threads = (0..count)
            .map(|_| spawn(client))
            .collect::<io::Result<Vec<_>>>()?;
        (threads.into_iter()).try_for_each(|it| it.join().expect("a client does not panic"))
    };
    let (((), segments), cpu) = counting_cpu(server, || counting_segments(run))?;
    let messages = 2 * count * ROUND_TRIPS_OF_A_THREAD;
    Ok((cpu / count as f64, messages as f64, segments))
}

/// Shows where the flows are.
fn ping_all(figure: f64, sockets: &mut [Socket]) -> Result<Outcome> {
    let ping = || Ok(sockets.iter_mut().try_for_each(|it| round_trips(it, 1))?);
    let ((), segments) = counting_segments(ping)?;
    Ok((figure, 2.0 * sockets.len() as f64, segments))
}

fn stay_silent(server: Server, duration: Duration, sockets: &mut [Socket]) -> Result<Outcome> {
    thread::sleep(WARM_UP);
    let ((), cpu) = cpu_of(server.pid, || {
        thread::sleep(duration);
        Ok(())
    })?;
    ping_all(cpu / 1e4 / duration.as_secs_f64(), sockets)
}

fn fork_for(duration: Duration, sockets: &mut [Socket]) -> Result<Outcome> {
    // SAFETY: it has no precondition.
    let fork = || in_child(|| unsafe { libc::_exit(0) });
    let (count, cpu) = cpu_of(std::process::id(), || repeat_for(duration, fork))?;
    ping_all(cpu / count, sockets)
}

fn send_paced(mut socket: Socket, rate: usize) -> Result<()> {
    rustix::thread::set_current_timer_slack(Some(std::num::NonZero::<u64>::MIN))?;
    let mut due = Instant::now();
    until_hang_up(|| {
        due += Duration::from_secs(1) / rate as u32;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        socket.write_all(&[0; MESSAGE_BYTES])
    })
}

fn receive_paced(server: Server, duration: Duration) -> Result<Outcome> {
    let mut socket = Polled::new(TCP.connect(server)?, Some(Epoll::new()?), None)?;
    let mut receive_for = |duration| {
        let mut bytes = 0;
        repeat_for(duration, || {
            let len = socket.read(&mut [0; 64 * MESSAGE_BYTES])?;
            ensure!(len > 0, "the sender has hung up");
            bytes += len;
            Ok(())
        })?;
        Ok((bytes / MESSAGE_BYTES) as f64)
    };
    receive_for(WARM_UP)?;
    let timed = || counting_segments(|| receive_for(duration));
    let ((messages, segments), cpu) = cpu_of(std::process::id(), timed)?;
    Ok((cpu / messages, messages, segments))
}
