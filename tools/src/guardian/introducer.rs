//! Introduces the two ends of a TCP connection to each other, whichever network namespaces they are in.
//!
//! It is one thread, which lives in an empty namespace and holds a connection for each caller.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use sockaccel_core::guardian::introduction::{Call, Introduction, MOST_DOORBELLS};
use sockaccel_core::guardian::{Tuple, message};
use sockaccel_core::ring::{FirstNumbers, SequenceReader};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::sock_diag::{self, SocketOwner};
use sockaccel_core::sys::{Errno, Result};
use zerocopy::{FromZeros, IntoBytes};

use super::alarm::Alarm;
use super::closers::Closers;
use super::front::PAUSE_WHEN_FULL;
use super::quota::Permit;
use super::shared::Shared;

const MOST_EVENTS: usize = 64;

struct Caller<'a> {
    line: OwnedFd,
    /// Its pid and uid.
    credentials: (u32, u32),
    stage: Stage,
    _place: Permit<'a>,
}

#[derive(Clone, Copy)]
enum Stage {
    Silent,
    Waiting(Call, FirstNumbers),
    /// It stays to hear of a change of the rules.
    Introduced,
}

pub struct Introducer<'a> {
    shared: &'a Shared,
    reader: SequenceReader,
    set: OwnedFd,
    neutral: OwnedFd,
    /// By the number of the line.
    callers: HashMap<RawFd, Caller<'a>>,
    waiting: HashMap<FirstNumbers, RawFd>,
    closers: Closers,
}

impl<'a> Introducer<'a> {
    /// Moves the calling thread to a new network namespace.
    pub fn new(shared: &'a Shared) -> Result<Self> {
        let reader = SequenceReader::load()?;
        // SAFETY: the table of descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        Ok(Self {
            shared,
            reader,
            set: epoll::create(CreateFlags::CLOEXEC)?,
            neutral: namespace_of(doorbell()?.as_fd())?,
            callers: HashMap::new(),
            waiting: HashMap::new(),
            closers: Closers::default(),
        })
    }

    fn watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        epoll::add(
            &self.set,
            fd,
            EventData::new_u64(fd.as_raw_fd() as u64),
            EventFlags::IN,
        )
    }

    /// Until the guardian leaves.
    pub fn serve(mut self, listener: BorrowedFd<'_>) -> Result<()> {
        let bell = self.shared.bell()?;
        self.watch(listener)?;
        self.watch(bell.event.as_fd())?;
        let (mut generation, mut events) = (
            self.shared.news().rules.generation,
            Vec::with_capacity(MOST_EVENTS),
        );
        while !self.shared.news().is_leaving {
            events.clear();
            let _ = epoll::wait(&self.set, spare_capacity(&mut events), None);
            let _alarm = Alarm::start();
            for number in events.iter().map(|event| event.data.u64() as RawFd) {
                if number == listener.as_raw_fd() {
                    self.accept(listener);
                } else if number == bell.event.as_raw_fd() {
                    let _ = rustix::io::read(&bell.event, &mut [0; 8]);
                    let latest = self.shared.news().rules.generation;
                    if std::mem::replace(&mut generation, latest) != latest {
                        self.announce_change();
                    }
                } else if self.hear(number).is_err_and(|error| error != Errno::AGAIN) {
                    self.hang_up(number);
                }
            }
        }
        Ok(())
    }

    fn accept(&mut self, listener: BorrowedFd<'_>) {
        let line = match rustix::net::accept_with(listener, SocketFlags::CLOEXEC) {
            Ok(line) => line,
            Err(Errno::AGAIN) => return,
            Err(_) => return std::thread::sleep(PAUSE_WHEN_FULL),
        };
        if let Ok(credentials @ (_, uid)) = KernelSocket(line.as_raw_fd()).peer_credentials()
            && let Some(place) = self.shared.callers.take(uid)
            && self.watch(line.as_fd()).is_ok()
        {
            let caller = Caller {
                line,
                credentials,
                stage: Stage::Silent,
                _place: place,
            };
            self.callers.insert(caller.line.as_raw_fd(), caller);
        }
    }

    fn hang_up(&mut self, number: RawFd) {
        if let Some(Caller {
            stage: Stage::Waiting(_, numbers),
            ..
        }) = self.callers.remove(&number)
        {
            self.waiting.remove(&numbers);
        }
    }

    fn announce_change(&mut self) {
        let is_listening =
            |_: &RawFd, caller: &mut Caller<'_>| matches!(caller.stage, Stage::Introduced);
        for (_, caller) in self.callers.extract_if(is_listening) {
            let _ = message::send(caller.line.as_fd(), [&[0], &[]], &[]);
        }
    }

    /// A caller has one thing to say.
    fn hear(&mut self, number: RawFd) -> Result<()> {
        let (caller, mut call) = (
            self.callers.get(&number).ok_or(Errno::AGAIN)?,
            Call::new_zeroed(),
        );
        let (_, uid) = caller.credentials;
        self.closers.check_room(uid)?;
        let (len, attached) = message::receive(caller.line.as_fd(), call.as_mut_bytes())?;
        let attached = self.closers.sift(uid, attached)?;
        let ([proof], Stage::Silent, true) =
            (&attached[..], caller.stage, len == size_of::<Call>())
        else {
            return Err(Errno::PROTO);
        };
        let numbers = (self.examine(caller.line.as_fd(), call.tuple, proof.as_fd()))
            .map_err(|_| Errno::PERM)?;
        if self.waiting.contains_key(&numbers) {
            return Err(Errno::EXIST);
        }
        let other = numbers
            .of_other_end()
            .iter()
            .find_map(|it| self.waiting.get(it).copied());
        self.set_stage(number, Stage::Waiting(call, numbers));
        self.waiting.insert(numbers, number);
        match other {
            Some(other) => self.introduce([other, number]).map_err(|_| {
                self.hang_up(other);
                Errno::PIPE
            }),
            None => Ok(()),
        }
    }

    fn set_stage(&mut self, number: RawFd, stage: Stage) {
        self.callers
            .entry(number)
            .and_modify(|caller| caller.stage = stage);
    }

    /// Fails unless `proof` names the established socket that has `tuple` in the caller's network namespace.
    fn examine(
        &self,
        line: BorrowedFd<'_>,
        tuple: Tuple,
        proof: BorrowedFd<'_>,
    ) -> Result<FirstNumbers> {
        let (status, sockets) = (cached_status(proof)?, cached_status(line)?);
        let device = |it: &rustix::fs::Statx| (it.stx_dev_major, it.stx_dev_minor);
        let (ends @ [local, peer], true) = (tuple.ends(), device(&status) == device(&sockets))
        else {
            return Err(Errno::PERM);
        };
        let held = SocketOwner {
            uid: status.stx_uid,
            inode: status.stx_ino,
        };
        let check = || {
            (sock_diag::owner(local, peer)? == Some(held))
                .then_some(())
                .ok_or(Errno::PERM)
        };
        // An accepted Unix socket belongs to the namespace of the one that connected.
        enter(namespace_of(line)?.as_fd())?;
        let numbers = check()
            .and_then(|()| self.reader.read(ends))
            .and_then(|numbers| check().map(|()| numbers));
        if enter(self.neutral.as_fd()).is_err() {
            // Whatever it made from now on would lead into that caller's namespace.
            std::process::abort();
        }
        numbers
    }

    /// The first offers.
    fn introduce(&mut self, numbers: [RawFd; 2]) -> Result<()> {
        let namespace = |fd: &OwnedFd| {
            KernelSocket(fd.as_raw_fd())
                .namespace()
                .ok_or(Errno::NOPROTOOPT)
        };
        for (end, connection) in pair()?.into_iter().enumerate() {
            let (caller, other) = (
                &self.callers[&numbers[end]],
                &self.callers[&numbers[1 - end]],
            );
            let (Stage::Waiting(call, first), (pid, uid)) = (caller.stage, other.credentials)
            else {
                return Err(Errno::PROTO);
            };
            let introduction = Introduction {
                neutral_namespace: namespace(&connection)?,
                namespace: namespace(&other.line)?,
                uid,
                pid,
                offers: (end == 0).into(),
            };
            let mut attached = vec![connection];
            if end == 0 {
                attached.extend(pair()?);
            }
            let has_stock = call.neutral_namespace == introduction.neutral_namespace;
            for _ in 0..MOST_DOORBELLS.min(if has_stock { call.doorbells } else { u64::MAX }) {
                attached.push(doorbell()?);
            }
            let attached = Vec::from_iter(attached.iter().map(AsFd::as_fd));
            message::send(
                caller.line.as_fd(),
                [introduction.as_bytes(), &[]],
                &attached,
            )?;
            self.waiting.remove(&first);
            self.set_stage(numbers[end], Stage::Introduced);
        }
        Ok(())
    }
}

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn pair() -> Result<[OwnedFd; 2]> {
    rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(Into::into)
}

fn doorbell() -> Result<OwnedFd> {
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)
}

/// Asking the file system of a stranger's file could block.
fn cached_status(file: BorrowedFd<'_>) -> Result<rustix::fs::Statx> {
    use rustix::fs::{AtFlags, StatxFlags};
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(file, c"", flags, StatxFlags::UID | StatxFlags::INO)
}

fn namespace_of(socket: BorrowedFd<'_>) -> Result<OwnedFd> {
    const SIOCGSKNS: libc::Ioctl = 0x894c;
    // SAFETY: it takes no argument, and gives a new descriptor.
    match unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSKNS) } {
        // SAFETY: as above.
        fd @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        _ => Err(Errno::PERM),
    }
}

fn enter(namespace: BorrowedFd<'_>) -> Result<()> {
    move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))
}
