//! The sockets that one process has put in the guardian's care.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::farewell::{Farewell, Herald};
use super::quota::{Place, Quota};
use crate::ring::guardian::{Connection, Repair, Tuple, is_in_repair};
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::raw_ip::Injector;
use crate::sys::{self, Errno, address, lock};

/// Segments that were steered just before a give-back are handed to the kernel after it.
const AFTERLIFE: Duration = Duration::from_secs(5);
const MOST_ENDED: usize = 4096;

/// The inodes of every session's wards.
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

struct Ward<'a> {
    fd: OwnedFd,
    connection: Connection,
    _place: Place<'a>,
    _custody: Custody,
}

impl Ward<'_> {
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
    fn abort_if_parked(&self, herald: &Herald) {
        let socket = self.socket();
        if is_in_repair(socket) {
            let farewell = Farewell::new(socket, self.connection);
            // It is silent in repair mode, and gives any other holder an error.
            socket.reset();
            let _ = Repair::OffWithoutProbe.apply(socket);
            // The process could make a connection up until just now.
            if socket.peer_address().is_some() {
                socket.reset();
            }
            herald.announce(farewell);
        }
    }
}

pub struct Wards<'a> {
    present: HashMap<Tuple, Ward<'a>>,
    /// The oldest first.
    ended: VecDeque<(Connection, Instant)>,
    /// The last one used, and its scope.
    injector: Option<(u32, Injector)>,
    quota: &'a Quota,
    herald: Herald,
}

impl<'a> Wards<'a> {
    pub fn new(quota: &'a Quota, herald: Herald) -> Self {
        Self {
            present: HashMap::new(),
            ended: VecDeque::new(),
            injector: None,
            quota,
            herald,
        }
    }

    pub fn has(&self, tuple: Tuple) -> bool {
        self.present.contains_key(&tuple)
    }

    fn get(&self, tuple: Tuple) -> sys::Result<&Ward<'a>> {
        self.present.get(&tuple).ok_or(Errno::PERM)
    }

    pub fn enrol(&mut self, tuple: Tuple, fd: OwnedFd) -> Result<(), Reason> {
        let socket = KernelSocket(fd.as_raw_fd());
        let custody = Custody::take(socket).ok_or(Reason::RepairRefused)?;
        let connection = Connection::of(socket)?;
        if connection.tuple() != tuple || self.present.contains_key(&tuple) {
            return Err(Reason::RepairRefused);
        }
        // Before Linux 5.14, a socket of another namespace cannot be told from one of ours.
        socket.namespace().ok_or(Reason::NoPrivilege)?;
        connection.check(socket)?;
        let ward = Ward {
            fd,
            connection,
            _place: self.quota.take().ok_or(Reason::OutOfResources)?,
            _custody: custody,
        };
        self.present.insert(tuple, ward);
        Ok(())
    }

    pub fn release(&mut self, tuple: Tuple) -> sys::Result<()> {
        let ward = self.present.remove(&tuple).ok_or(Errno::PERM)?;
        ward.abort_if_parked(&self.herald);
        if self.ended.len() == MOST_ENDED {
            self.ended.pop_front();
        }
        self.ended.push_back((ward.connection, Instant::now()));
        Ok(())
    }

    pub fn set_repair(&self, tuple: Tuple, repair: Repair) -> sys::Result<()> {
        let ward = self.get(tuple)?;
        if repair == Repair::On && ward.has_strayed() {
            return Err(Errno::PERM);
        }
        repair.apply(ward.socket())?;
        // A connection that was made up in repair mode must not come to pass for a real one. Only
        // now can it no longer be swapped after the check.
        if ward.has_strayed() {
            ward.socket().reset();
            return Err(Errno::PERM);
        }
        Ok(())
    }

    pub fn drop_input(&self, tuple: Tuple) -> sys::Result<()> {
        self.get(tuple)?.socket().drop_all_input()
    }

    pub fn rebind(&self, tuple: Tuple) -> sys::Result<()> {
        let ward = self.get(tuple)?;
        if !is_in_repair(ward.socket()) {
            return Err(Errno::PERM);
        }
        ward.connection.rebind(ward.socket())
    }

    pub fn inject(&mut self, packet: &[u8]) -> sys::Result<()> {
        let tuple = Tuple::receiving(packet).ok_or(Errno::INVAL)?;
        let connection = (self.present.get(&tuple).map(|ward| ward.connection))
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

impl Drop for Wards<'_> {
    fn drop(&mut self) {
        for ward in self.present.values() {
            ward.abort_if_parked(&self.herald);
        }
    }
}
