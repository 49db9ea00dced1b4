//! Doorbells: a datagram socket for each sleeping thread, which any process can ring by name.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::rand::GetRandomFlags;

use super::PROTOCOL_VERSION;
use super::mailbox::DOORBELLS;
use crate::sys::atomic_ref::AtomicRef;
use crate::sys::fault::{self, Step};
use crate::sys::per_process::PerProcess;
use crate::sys::poll::{self, PollFd};
use crate::sys::private_fd::{self, PrivateFd};
use crate::sys::{Errno, Result, lock};

/// The number of the service thread's doorbell.
pub(crate) const SERVICE: usize = DOORBELLS;
/// So many have a waiter slot each.
const PLENTY: usize = 32;

static PROCESS: PerProcess<Process> = PerProcess::new();
static INHERITED_WAKE_SOCKET: AtomicRef<PrivateFd> = AtomicRef::none();

#[derive(Default)]
struct Process {
    token: OnceLock<ProcessToken>,
    /// Rings other sockets. It has no name of its own.
    wake_sender: OnceLock<PrivateFd>,
    pool: Mutex<Pool>,
    on_loan: AtomicUsize,
}

#[derive(Default)]
struct Pool {
    all: Vec<Arc<Bell>>,
    idle: Vec<Arc<Bell>>,
    next_number: usize,
}

/// Names a process to its partners. Pids repeat, and mean nothing in another pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessToken(pub u64);

impl ProcessToken {
    pub const BITS: u32 = 60;

    pub fn own() -> Self {
        *(PROCESS.get().token).get_or_init(|| Self(random() >> (u64::BITS - Self::BITS)))
    }

    pub(super) fn address(self, doorbell: usize) -> Result<SocketAddrUnix> {
        use std::io::Write;
        let (mut name, token) = (arrayvec::ArrayVec::<u8, 64>::new(), self.0);
        write!(
            name,
            "sockaccel/{PROTOCOL_VERSION}/bell/{token:x}/{doorbell}"
        )
        .map_err(|_| Errno::NAMETOOLONG)?;
        SocketAddrUnix::new_abstract_name(&name)
    }

    /// Rings one of that process's doorbells. Never blocks.
    pub fn ring(self, doorbell: usize, message: &[u8]) -> Result<()> {
        ring_from(wake_sender()?, &self.address(doorbell)?, message)
    }

    /// Like [`Self::ring`], in a child that may have left the network namespace, lowered its limit
    /// on descriptors, or after a vfork closed ours.
    pub(crate) fn ring_from_anywhere(self, doorbell: usize, message: &[u8]) -> Result<()> {
        let address = self.address(doorbell)?;
        let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
        let fresh = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None);
        let sent = fresh.and_then(|socket| {
            let sent = rustix::net::sendto(&socket, message, SendFlags::DONTWAIT, &address);
            private_fd::close_quietly(socket);
            sent
        });
        match (sent, inherited_wake_socket()) {
            (Err(_), Some(inherited)) => ring_from(inherited, &address, message),
            _ => sent.map(drop),
        }
    }
}

pub(crate) fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, GetRandomFlags::NONBLOCK);
    // Early in boot there is no randomness, and the time still tells processes apart.
    u64::from_ne_bytes(bytes) ^ crate::sys::clock::since_epoch() << 4
}

pub(crate) fn unix_socket(kind: SocketType) -> Result<PrivateFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    PrivateFd::open(|| rustix::net::socket_with(AddressFamily::UNIX, kind, flags, None))
}

/// Says whether others may send descriptors to a Unix socket. Linux 6.16 and later obey.
pub(crate) fn allow_descriptors(socket: &PrivateFd, allowed: bool) {
    let name = (libc::SOL_SOCKET, linux_raw_sys::net::SO_PASSRIGHTS as i32);
    let _ = socket.with_socket(|socket| socket.set_option(name, i32::from(allowed)));
}

pub(crate) fn wake_sender() -> Result<&'static PrivateFd> {
    let wake_sender = &PROCESS.get().wake_sender;
    if let Some(open) = wake_sender.get().filter(|it| it.is_open()) {
        return Ok(open);
    }
    let fresh = unix_socket(SocketType::DGRAM)?;
    if let Some(closed) = wake_sender.get() {
        return closed.replace(&fresh).map(|()| closed);
    }
    let wake_sender = wake_sender.get_or_init(|| fresh);
    INHERITED_WAKE_SOCKET.set(Some(wake_sender));
    Ok(wake_sender)
}

/// The one private descriptor that a forked child keeps, so that it can always reach its parent.
pub fn inherited_wake_socket() -> Option<&'static PrivateFd> {
    INHERITED_WAKE_SOCKET.get()
}

pub(super) fn ring_from(
    socket: &PrivateFd,
    address: &SocketAddrUnix,
    message: &[u8],
) -> Result<()> {
    if fault::check(Step::Doorbell).is_err() {
        // The worst that can happen to it is to be lost with nobody knowing.
        return Ok(());
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    socket.with(|fd| rustix::net::sendto(fd, message, flags, address).map(drop))
}

pub(crate) struct Bell {
    pub(super) number: usize,
    socket: PrivateFd,
}

impl Bell {
    pub fn open(number: usize) -> Result<Self> {
        Self::bind(unix_socket(SocketType::DGRAM)?, number)
    }

    /// It can be rung from the network namespace of `socket`.
    pub(super) fn bind(socket: PrivateFd, number: usize) -> Result<Self> {
        let address = ProcessToken::own().address(number)?;
        allow_descriptors(&socket, false);
        socket.with(|fd| rustix::net::bind(fd, &address))?;
        Ok(Self { number, socket })
    }

    pub fn poll_entry(&self) -> PollFd {
        poll::entry(self.socket.number(), poll::READABLE)
    }

    /// Takes one ring, and returns the length of its message.
    pub fn answer(&self, message: &mut [u8]) -> Result<usize> {
        (self.socket).with(|fd| Ok(rustix::net::recv(fd, message, RecvFlags::DONTWAIT)?.0))
    }

    /// Works even if the process has moved to another network namespace.
    pub fn ring_itself(&self) {
        if let Ok(address) = ProcessToken::own().address(self.number) {
            let _ = ring_from(&self.socket, &address, &[]);
        }
    }
}

/// A doorbell on loan to one sleeping thread.
pub struct Doorbell(Arc<Bell>);

impl Doorbell {
    pub fn take() -> Result<Self> {
        let mut pool = lock(&PROCESS.get().pool);
        while let Some(bell) = pool.idle.pop() {
            if bell.socket.is_open() {
                return Ok(Self::lend(bell));
            }
        }
        while pool.next_number < DOORBELLS {
            match Bell::open(pool.next_number) {
                Err(Errno::ADDRINUSE) => pool.next_number += 1,
                opened => {
                    let bell = Arc::new(opened?);
                    pool.next_number += 1;
                    pool.all.push(Arc::clone(&bell));
                    return Ok(Self::lend(bell));
                }
            }
        }
        Err(Errno::MFILE)
    }

    fn lend(bell: Arc<Bell>) -> Self {
        PROCESS.get().on_loan.fetch_add(1, Relaxed);
        Self(bell)
    }

    /// Whether so many threads sleep on one that further threads should do without, if they can.
    #[inline]
    pub fn are_scarce() -> bool {
        PROCESS.get().on_loan.load(Relaxed) >= PLENTY
    }

    pub fn number(&self) -> usize {
        self.0.number
    }

    pub fn poll_entry(&self) -> PollFd {
        self.0.poll_entry()
    }

    pub fn answer(&self) {
        let _ = self.0.answer(&mut []);
    }

    /// Wakes the thread of this process that has doorbell `number`.
    pub fn ring_own(number: usize) {
        if ProcessToken::own().ring(number, &[]).is_err() {
            Self::ring_all();
        }
    }

    pub(crate) fn ring_all() {
        for bell in &lock(&PROCESS.get().pool).all {
            bell.ring_itself();
        }
    }

    /// Closes the doorbells, unless one is on loan.
    pub(crate) fn close_idle() {
        let mut pool = lock(&PROCESS.get().pool);
        let count = |bells: &[Arc<Bell>]| bells.iter().filter(|it| it.socket.is_open()).count();
        if count(&pool.idle) == count(&pool.all) {
            *pool = Pool::default();
        }
    }

    /// A descriptor that always polls as writable.
    pub fn always_writable() -> Result<&'static PrivateFd> {
        wake_sender()
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        lock(&PROCESS.get().pool).idle.push(Arc::clone(&self.0));
        PROCESS.get().on_loan.fetch_sub(1, Relaxed);
    }
}
