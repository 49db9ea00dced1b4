//! One capture, from the tool's request until the tool has gone.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::buffer::Writer;
use super::format::{BUFFER_OFFSET, Control, LARGEST_SEGMENT, LOCK, Record, Request, Word, kind};
use crate::service;
use crate::shm::circular::{Circular, Source};
use crate::stats::{self, StatsFile};
use crate::sys::fault_guard::Expendable;
use crate::sys::flags::FLAGS;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::{Errno, Result, clock, lock, range_lock};

/// How soon the tool's end is noticed.
const WATCH_GAP: Duration = Duration::from_millis(100);

/// No other lock is taken while this one is held.
static SESSION: PerProcess<Mutex<Option<Session>>> = PerProcess::new();

pub(super) struct Session {
    control: Control<'static>,
    request: Request,
    writer: Writer,
    /// The buffer lies in the stats file, which anybody may truncate.
    expendable: &'static Expendable,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.expendable.leave();
    }
}

pub(super) fn with(call: impl FnOnce(&mut Session)) {
    match &mut *lock(SESSION.get()) {
        Some(session) => call(session),
        // A forked child inherits the flag, but not the capture.
        None => FLAGS.is_capturing.store(false, Relaxed),
    }
}

/// Returns the one before, for the caller to unmap while no tap has to wait.
fn replace(new: Option<Session>) -> Option<Session> {
    let mut session = lock(SESSION.get());
    FLAGS.is_capturing.store(new.is_some(), Relaxed);
    std::mem::replace(&mut session, new)
}

/// Called before the service thread starts, and whenever it wakes.
pub fn start_if_requested() {
    let Some(file) = stats::published_file() else {
        return;
    };
    let control = Control::within(file.header);
    let ticket = control.get(Word::Ticket);
    if control.answer_to(ticket).is_some() || lock(SESSION.get()).is_some() {
        return;
    }
    let started = Session::open(file, Control::within(file.header)).map(|session| {
        replace(Some(session));
        service::schedule(move || watch(file, ticket), WATCH_GAP);
    });
    control.answer(ticket, started);
    match started {
        Ok(()) => log::info!("a capture has started"),
        Err(error) => log::info!("a capture is refused: {error}"),
    }
}

fn watch(file: &StatsFile, ticket: u64) -> Option<Duration> {
    let control = Control::within(file.header);
    if control.get(Word::Ticket) == ticket {
        match file.fd.with(check_tool) {
            Ok(()) => return Some(WATCH_GAP),
            refusal => control.answer(ticket, refusal),
        }
    }
    replace(None);
    let _ = file.fd.with(remove_buffer);
    log::info!("the capture has ended");
    None
}

/// Fails if the tool is gone, or if another user could read what it is given.
fn check_tool(file: BorrowedFd<'_>) -> Result<()> {
    range_lock::find_other(KernelSocket(file.as_raw_fd()), LOCK)?.ok_or(Errno::SRCH)?;
    let status = rustix::fs::fstat(file)?;
    let is_own = [0, rustix::process::geteuid().as_raw()].contains(&status.st_uid);
    (is_own && status.st_mode & 0o077 == 0)
        .then_some(())
        .ok_or(Errno::ACCESS)
}

fn remove_buffer(file: BorrowedFd<'_>) -> Result<()> {
    match rustix::fs::fstat(file)?.st_size as u64 > BUFFER_OFFSET {
        true => rustix::fs::ftruncate(file, BUFFER_OFFSET),
        false => Ok(()),
    }
}

impl Session {
    fn open(file: &StatsFile, control: Control<'static>) -> Result<Self> {
        let request = control.request()?;
        let buffer = file.fd.with(|fd| {
            check_tool(fd)?;
            stats::allocate_and_map(fd, BUFFER_OFFSET, request.buffer_bytes)
                .inspect_err(|_| _ = remove_buffer(fd))
        })?;
        Ok(Self {
            expendable: Expendable::enter(&buffer),
            writer: Writer::new(Circular(buffer), &control),
            control,
            request,
        })
    }

    pub fn add(
        &mut self,
        mut record: Record,
        descriptors: Option<&[RawFd]>,
        mut payload: Source<'_>,
        mut len: usize,
    ) {
        let is_unwanted = |fds: &[RawFd]| !fds.iter().any(|&fd| self.request.wants(fd));
        if !self.request.descriptors.is_empty() && descriptors.is_some_and(is_unwanted) {
            return;
        }
        record.time = clock::since_epoch();
        loop {
            let part = match record.kind {
                kind::STREAM => len.min(LARGEST_SEGMENT),
                _ => len,
            };
            record.length = part as u32;
            record.captured = part.min(self.request.snap_length) as u32;
            self.writer.push(&self.control, record, payload);
            len -= part;
            if len == 0 {
                return;
            }
            payload.skip(part);
            record.offset += part as u64;
        }
    }
}
