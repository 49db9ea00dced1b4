//! The sockets that one process has put in the guardian's care.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::quota::{Place, Quota};
use super::reset_peer::{Reset, ResetQueue};
use sockaccel_core::guardian::message::Failure;
use sockaccel_core::guardian::{Connection, REPAIR_REFUSED, Repair, Tuple, is_in_repair};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::raw_ip::Injector;
use sockaccel_core::sys::{self, Errno, address, lock};

/// Segments that were steered just before a give-back are handed to the kernel after it.
const AFTERLIFE: Duration = Duration::from_secs(5);
const MOST_ENDED: usize = 4096;

/// The inodes of every session's guarded sockets.
static IN_CUSTODY: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Keeps a socket to one session. Otherwise a second could enrol a connection that was made up in
/// repair mode, in the moment before the first resets it.
struct Custody(u64);

impl Custody {
    fn take(socket: KernelSocket) -> Option<Self> {
        let inode = socket.inode().ok()?;
        let is_new = lock(&IN_CUSTODY).insert(inode);
        is_new.then(|| Self(inode))
    }
}

impl Drop for Custody {
    fn drop(&mut self) {
        lock(&IN_CUSTODY).remove(&self.0);
    }
}

struct GuardedSocket<'a> {
    fd: OwnedFd,
    connection: Connection,
    _place: Place<'a>,
    _custody: Custody,
}

impl GuardedSocket<'_> {
    fn socket(&self) -> KernelSocket {
        KernelSocket(self.fd.as_raw_fd())
    }

    /// The process shares the socket, and can connect it anew.
    fn has_strayed(&self) -> bool {
        let socket = self.socket();
        (socket.local_address().zip(socket.peer_address()))
            .is_some_and(|(local, peer)| Tuple::new(local, peer) != self.connection.tuple())
    }

    /// Nobody knows a parked socket's sequence numbers any more, so its connection has to end.
    fn abort_if_parked(&self, resets: &ResetQueue) {
        let socket = self.socket();
        if is_in_repair(socket) {
            let reset = Reset::new(socket, self.connection);
            // It is silent in repair mode, and gives any other holder an error.
            socket.reset();
            let _ = Repair::OffWithoutProbe.apply(socket);
            // The process could make a connection up until just now.
            if socket.peer_address().is_some() {
                socket.reset();
            }
            let _ = resets.send(reset);
        }
    }
}

pub struct GuardedSockets<'a> {
    present: HashMap<Tuple, GuardedSocket<'a>>,
    /// The oldest first.
    ended: VecDeque<(Connection, Instant)>,
    /// The last one used, and its scope.
    injector: Option<(u32, Injector)>,
    quota: &'a Quota,
    resets: ResetQueue,
}

impl<'a> GuardedSockets<'a> {
    pub fn new(quota: &'a Quota, resets: ResetQueue) -> Self {
        Self {
            present: HashMap::new(),
            ended: VecDeque::new(),
            injector: None,
            quota,
            resets,
        }
    }

    pub fn has(&self, tuple: Tuple) -> bool {
        self.present.contains_key(&tuple)
    }

    fn get(&self, tuple: Tuple) -> sys::Result<&GuardedSocket<'a>> {
        self.present.get(&tuple).ok_or(Errno::PERM)
    }

    pub fn enrol(&mut self, tuple: Tuple, fd: OwnedFd) -> Result<(), Failure> {
        let socket = KernelSocket(fd.as_raw_fd());
        let custody = Custody::take(socket).ok_or(REPAIR_REFUSED)?;
        let connection = Connection::of(socket)?;
        if connection.tuple() != tuple || self.present.contains_key(&tuple) {
            return Err(REPAIR_REFUSED.into());
        }
        // Before Linux 5.14, a socket of another namespace cannot be told from one of ours.
        if socket.namespace().is_none() || !connection.is_within_privilege(socket) {
            return Err(Errno::PERM.into());
        }
        connection.check_tracking()?;
        let guarded = GuardedSocket {
            fd,
            connection,
            _place: self.quota.take().ok_or(Reason::OutOfResources)?,
            _custody: custody,
        };
        self.present.insert(tuple, guarded);
        Ok(())
    }

    pub fn release(&mut self, tuple: Tuple) -> sys::Result<()> {
        let guarded = self.present.remove(&tuple).ok_or(Errno::PERM)?;
        guarded.abort_if_parked(&self.resets);
        if self.ended.len() == MOST_ENDED {
            self.ended.pop_front();
        }
        self.ended.push_back((guarded.connection, Instant::now()));
        Ok(())
    }

    pub fn set_repair(&self, tuple: Tuple, repair: Repair) -> sys::Result<()> {
        let guarded = self.get(tuple)?;
        if repair == Repair::On && guarded.has_strayed() {
            return Err(Errno::PERM);
        }
        repair.apply(guarded.socket())?;
        // A connection that was made up in repair mode must not come to pass for a real one. Only
        // now can it no longer be swapped after the check.
        if guarded.has_strayed() {
            guarded.socket().reset();
            return Err(Errno::PERM);
        }
        Ok(())
    }

    pub fn drop_input(&self, tuple: Tuple) -> sys::Result<()> {
        self.get(tuple)?.socket().drop_all_input()
    }

    pub fn rebind(&self, tuple: Tuple) -> sys::Result<()> {
        let guarded = self.get(tuple)?;
        if !is_in_repair(guarded.socket()) {
            return Err(Errno::PERM);
        }
        guarded.connection.rebind(guarded.socket())
    }

    pub fn inject(&mut self, packet: &[u8]) -> sys::Result<()> {
        let tuple = Tuple::receiving(packet).ok_or(Errno::INVAL)?;
        let connection = (self.present.get(&tuple).map(|guarded| guarded.connection))
            .or_else(|| self.just_ended(tuple))
            .ok_or(Errno::PERM)?;
        let scope = address::scope(connection.local);
        self.injector.take_if(|(last, _)| *last != scope);
        let (_, injector) = (self.injector).get_or_insert_with(|| (scope, Injector::open(scope)));
        injector.inject(packet)
    }

    fn just_ended(&self, tuple: Tuple) -> Option<Connection> {
        (self.ended.iter().rev())
            .take_while(|(_, at)| at.elapsed() < AFTERLIFE)
            .map(|&(connection, _)| connection)
            .find(|connection| connection.tuple() == tuple)
    }
}

impl Drop for GuardedSockets<'_> {
    fn drop(&mut self) {
        for guarded in self.present.values() {
            guarded.abort_if_parked(&self.resets);
        }
    }
}
