//! The rdma rings that one process has put in the guardian's care. After its death, each partner is
//! sent the rest of every stream, over the ring's control connection.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{RecvFlags, Shutdown, sockopt};
use sockaccel_core::guardian::message::{Failure, RdmaName};
use sockaccel_core::guardian::{Connection, Tuple};
use sockaccel_core::ring::rdma::{ControlLedger, EnrolledQueues};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::{self, Errno};

use super::quota::Permit;
use super::shared::Shared;

/// How long a partner may take nothing. Linux keeps a dead process's socket for about as long.
const STALL_LIMIT: Duration = Duration::from_secs(300);
/// No event tells that the last byte has been acknowledged.
const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};
const READ_BYTES: usize = 64 << 10;

struct Ring<'a> {
    control: OwnedFd,
    ledger: OwnedFd,
    flows: HashMap<u32, (EnrolledQueues, Permit<'a>)>,
    _place: Permit<'a>,
}

impl Ring<'_> {
    fn socket(&self) -> KernelSocket {
        KernelSocket(self.control.as_raw_fd())
    }

    /// After half a message, the partner would take our words for the rest of it.
    fn can_be_finished(&self) -> bool {
        let is_at_boundary = |ledger: ControlLedger| {
            (self.socket().total_written()).is_ok_and(|written| ledger.is_boundary(written))
        };
        !self.flows.is_empty() && ControlLedger::open(self.ledger.as_fd()).is_ok_and(is_at_boundary)
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        // The process could have made the last close block.
        let _ = sockopt::set_socket_linger(&self.control, None);
    }
}

/// The ring of a dead process, until its partner's kernel has the last words.
struct Orphan<'a> {
    ring: Ring<'a>,
    /// Of one flow at a time.
    outbox: VecDeque<u8>,
    last_progress: Instant,
}

impl Orphan<'_> {
    /// Fails with EAGAIN while there is more to write.
    fn write(&mut self) -> sys::Result<()> {
        loop {
            while !self.outbox.is_empty() {
                let sent = self.ring.socket().send(self.outbox.make_contiguous())?;
                self.outbox.drain(..sent);
                self.last_progress = Instant::now();
            }
            let Some((tag, (queues, _))) = self.ring.flows.extract_if(|_, _| true).next() else {
                return Ok(());
            };
            queues.write_last_words(tag, &mut self.outbox);
        }
    }

    /// Says whether there is more to do. If the socket were closed with bytes unacknowledged, any
    /// message of the partner's would reset it and drop them.
    fn advance(&mut self, scrap: &mut [u8]) -> bool {
        let is_open = matches!(
            rustix::net::recv(&self.ring.control, scrap, RecvFlags::DONTWAIT),
            Ok((1.., _)) | Err(Errno::AGAIN)
        );
        let is_pending = match self.write() {
            Ok(()) => {
                let _ = rustix::net::shutdown(&self.ring.control, Shutdown::Write);
                matches!(self.ring.socket().outgoing(), Ok(1..))
            }
            Err(error) => error == Errno::AGAIN,
        };
        is_open && is_pending && self.last_progress.elapsed() < STALL_LIMIT
    }

    fn poll_entry(&self) -> PollFd<'_> {
        let mut wanted = PollFlags::IN;
        wanted.set(PollFlags::OUT, !self.outbox.is_empty());
        PollFd::new(&self.ring.control, wanted)
    }
}

pub struct RdmaRings<'a> {
    present: HashMap<u32, Ring<'a>>,
    shared: &'a Shared,
    user: u32,
}

impl<'a> RdmaRings<'a> {
    pub fn new(shared: &'a Shared, user: u32) -> Self {
        Self {
            present: HashMap::new(),
            shared,
            user,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.present.is_empty()
    }

    fn take_place(&self) -> Result<Permit<'a>, Reason> {
        (self.shared.sockets.take(self.user)).ok_or(Reason::OutOfResources)
    }

    pub fn enrol(&mut self, ring: u32, control: OwnedFd, ledger: OwnedFd) -> Result<(), Failure> {
        // What we write to any other kind of socket could carry our credentials.
        Connection::of(KernelSocket(control.as_raw_fd()))?;
        ControlLedger::open(ledger.as_fd())?;
        if self.present.contains_key(&ring) {
            return Err(Errno::EXIST.into());
        }
        let enrolled = Ring {
            _place: self.take_place()?,
            ledger,
            control,
            flows: HashMap::new(),
        };
        self.present.insert(ring, enrolled);
        Ok(())
    }

    pub fn enrol_flow(
        &mut self,
        name: RdmaName,
        tuple: Tuple,
        queues: OwnedFd,
    ) -> Result<(), Failure> {
        let place = self.take_place()?;
        let flows = &mut self.present.get_mut(&name.ring).ok_or(Errno::NOENT)?.flows;
        if flows.contains_key(&name.tag) {
            return Err(Errno::EXIST.into());
        }
        flows.insert(name.tag, (EnrolledQueues::new(queues, tuple)?, place));
        Ok(())
    }

    pub fn release_flow(&mut self, name: RdmaName) -> sys::Result<()> {
        let ring = self.present.get_mut(&name.ring).ok_or(Errno::NOENT)?;
        ring.flows.remove(&name.tag).map(drop).ok_or(Errno::NOENT)
    }

    pub fn release(&mut self, ring: u32) -> sys::Result<()> {
        self.present.remove(&ring).map(drop).ok_or(Errno::NOENT)
    }
}

impl Drop for RdmaRings<'_> {
    /// The rings take turns, so a stopped partner delays no other.
    fn drop(&mut self) {
        let adopt = |ring| Orphan {
            ring,
            outbox: VecDeque::new(),
            last_progress: Instant::now(),
        };
        let rings = std::mem::take(&mut self.present).into_values();
        let mut orphans = Vec::from_iter(rings.filter(Ring::can_be_finished).map(adopt));
        let flows = orphans.iter_mut().flat_map(|it| it.ring.flows.values_mut());
        flows.for_each(|(queues, _)| queues.count_kernel_bytes());
        let mut scrap = vec![0; READ_BYTES];
        loop {
            orphans.retain_mut(|orphan| orphan.advance(&mut scrap));
            if orphans.is_empty() {
                return;
            }
            let mut entries = Vec::from_iter(orphans.iter().map(Orphan::poll_entry));
            let _ = rustix::event::poll(&mut entries, Some(&TICK));
        }
    }
}
