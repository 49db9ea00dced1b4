//! One process that is being captured. Nothing that it writes is trusted.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use sockaccel_core::capture::buffer::Reader;
use sockaccel_core::capture::format::{BUFFER_OFFSET, Control, LOCK, Record, Request};
use sockaccel_core::shm::circular::Circular;
use sockaccel_core::stats::format::{WORD_BYTES, header};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::mapping::Mapping;
use sockaccel_core::sys::{clock, range_lock};

use super::descriptors::FrameFilter;
use super::say;

/// A process that has a ring looks for a request at least once a second.
const USUAL_WAIT: Duration = Duration::from_millis(1200);

enum State {
    /// Holds when to explain the wait, until that has been done.
    Asking(Option<Instant>),
    Reading(Reader),
    Ended,
    Failed,
}

pub struct Source {
    pub name: String,
    pub dropped: u64,
    file: File,
    header: Mapping,
    ticket: u64,
    request: Request,
    filter: FrameFilter,
    state: State,
}

fn control(header: &Mapping) -> Control<'_> {
    let words = header.words().first_chunk();
    Control::within(words.expect("the mapping is a header long"))
}

impl Source {
    /// `file` is the process's stats file, open for writing.
    pub fn attach(name: String, file: File, request: &Request) -> Result<Self> {
        match range_lock::lock_exclusively(KernelSocket(file.as_raw_fd()), LOCK) {
            Err(Errno::AGAIN) => {
                bail!("{name} is being captured already, by another accel capture")
            }
            locked => locked.with_context(|| format!("cannot lock the stats file of {name}"))?,
        }
        catch_truncation();
        let header = Mapping::new(file.as_fd(), 0, header::WORDS * WORD_BYTES)
            .with_context(|| format!("cannot map the stats file of {name}"))?;
        let ticket = clock::since_epoch();
        control(&header).ask(ticket, request);
        Ok(Self {
            name,
            dropped: 0,
            filter: FrameFilter::new(request, &file),
            file,
            header,
            ticket,
            request: request.clone(),
            state: State::Asking(Some(Instant::now() + USUAL_WAIT)),
        })
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended | State::Failed)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed)
    }

    pub fn fail(&mut self, why: &str) {
        if !self.has_failed() {
            say(&format!("accel: cannot capture {}: {why}", self.name));
            self.state = State::Failed;
        }
    }

    /// The selected records that have come since the last call, each with its bytes.
    pub fn drain(&mut self) -> Vec<(Record, Vec<u8>)> {
        let mut records = Vec::new();
        // Asked first, so that the last records of a process that has gone are still read.
        let is_gone = flock(&self.file, FlockOperation::NonBlockingLockShared).is_ok();
        if let Err(error) = self.take_answer() {
            self.fail(&format!("{error:#}"));
        }
        if let State::Reading(reader) = &mut self.state {
            let keep = |record, bytes| records.push((record, bytes));
            match reader.drain(&control(&self.header), keep) {
                Ok(dropped) => self.dropped = dropped,
                Err(_) => self.fail("its buffer is damaged"),
            }
        }
        if is_gone && !self.has_ended() {
            say(&format!("{} has ended", self.name));
            self.state = State::Ended;
        }
        self.filter.narrow(&mut records, &self.request, &self.file);
        records
    }

    fn take_answer(&mut self) -> Result<()> {
        let answer = control(&self.header).answer_to(self.ticket).transpose();
        match (answer.map_err(explain_refusal)?, &mut self.state) {
            (Some(()), State::Asking(_)) => {
                self.state = State::Reading(Reader::new(self.map_buffer()?));
                say(&format!("capturing {}", self.name));
            }
            (None, &mut State::Asking(Some(due))) if due <= Instant::now() => {
                self.state = State::Asking(None);
                say(&format!(
                    "waiting for {}, which has no accelerated flow yet or is stopped",
                    self.name
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn map_buffer(&self) -> Result<Circular> {
        let len = self.request.buffer_bytes;
        let is_there = self.file.metadata()?.len() >= BUFFER_OFFSET + len as u64;
        ensure!(is_there, "its buffer is missing");
        let memory = Mapping::new(self.file.as_fd(), BUFFER_OFFSET, len)?;
        Ok(Circular(memory))
    }
}

fn explain_refusal(error: Errno) -> anyhow::Error {
    match error {
        Errno::PROTO => anyhow!("its library is of another version; use the accel built with it"),
        Errno::ACCESS => anyhow!("another user could read its stats file"),
        Errno::FBIG => anyhow!("its limit on file size (ulimit -f) is too low"),
        _ => anyhow!("it cannot make its buffer: {error}"),
    }
}

/// A file's owner can shorten it under our mappings.
fn catch_truncation() {
    extern "C" fn give_up(_: c_int) {
        let message = b"accel: a captured process has removed its buffer\n";
        let _ = rustix::io::write(std::io::stderr(), message);
        // SAFETY: _exit is async-signal-safe.
        unsafe { libc::_exit(1) }
    }
    // SAFETY: so is all that the handler does.
    unsafe { libc::signal(libc::SIGBUS, give_up as *const () as libc::sighandler_t) };
}
