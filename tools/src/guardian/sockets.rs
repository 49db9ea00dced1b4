//! The sockets that one process has put in the guardian's care.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use sockaccel_core::guardian::message::Failure;
use sockaccel_core::guardian::{Connection, REPAIR_REFUSED, Repair, Tuple, is_in_repair};
use sockaccel_core::proto::{Protocol, as_ipv6};
use sockaccel_core::socket::stream::Estate;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::raw_ip::Injector;
use sockaccel_core::sys::{self, Errno, address};

use super::grant::{is_here, is_transparent};
use super::quota::Permit;
use super::reset_peer::{Reset, ResetQueue};
use super::shared::Shared;

/// Segments that were steered just before a give-back are handed to the kernel after it.
const INJECTION_GRACE: Duration = Duration::from_secs(5);
const MOST_ENDED: usize = 4096;

/// Keeps a socket to one session. Otherwise a second could enrol a connection that was made up in
/// repair mode, in the moment before the first resets it. A ledger that served many
/// would have us copy it as often.
struct Custody<'a>(&'a Shared, [u64; 2]);

impl<'a> Custody<'a> {
    fn take(shared: &'a Shared, file: &OwnedFd) -> Option<Self> {
        let identity = rustix::fs::fstat(file)
            .map(|it| [it.st_dev, it.st_ino])
            .ok()?;
        shared
            .in_custody
            .insert(identity)
            .then(|| Self(shared, identity))
    }
}

impl Drop for Custody<'_> {
    fn drop(&mut self) {
        self.0.in_custody.remove(&self.1);
    }
}

struct GuardedSocket<'a> {
    fd: OwnedFd,
    connection: Connection,
    /// With its ledger. One that was parked under an earlier guardian has neither.
    estate: Option<(Estate, OwnedFd)>,
    anchor: Option<OwnedFd>,
    _place: Permit<'a>,
    _custody: (Custody<'a>, Option<Custody<'a>>),
}

impl GuardedSocket<'_> {
    fn socket(&self) -> KernelSocket {
        KernelSocket(self.fd.as_raw_fd())
    }

    /// The process shares the socket, and can connect it anew.
    fn has_strayed(&self) -> bool {
        has_other_ends(self.socket(), self.connection.tuple())
    }

    /// The socket is disconnected for a moment. A segment that reached the kernel just then would be
    /// answered with a reset, so the steering rule has to outlast this.
    fn rebuild(&mut self) {
        let (socket, has_strayed) = (self.socket(), self.has_strayed());
        if let Some((estate, ledger)) = self.estate.as_mut().filter(|_| !has_strayed) {
            estate.rebuild(self.connection, socket, ledger.as_fd());
        }
        self.anchor = None;
    }

    /// Gives the connection back to the kernel on a dead process's behalf.
    fn finish(&self, resets: &ResetQueue) {
        let settle = |(estate, ledger): &(Estate, OwnedFd)| {
            estate.settle(self.connection, self.socket(), ledger.as_fd())
        };
        let settled = self
            .estate
            .as_ref()
            .filter(|_| !self.has_strayed())
            .map(settle);
        self.abort_if_parked(resets);
        // Some of its bytes are missing, or another holder has made a connection up meanwhile.
        if matches!(settled, Some(Err(_))) || settled.is_some() && self.has_strayed() {
            self.socket().reset();
            self.tell_peer(resets);
        } else if settled.is_some() && Estate::ends_in_inexact_reset(self.socket()) {
            self.tell_peer(resets);
        }
    }

    fn tell_peer(&self, resets: &ResetQueue) {
        let _ = resets.send(Reset::new(self.socket(), self.connection));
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
    shared: &'a Shared,
    user: u32,
    resets: ResetQueue,
}

impl<'a> GuardedSockets<'a> {
    pub fn new(shared: &'a Shared, user: u32, resets: ResetQueue) -> Self {
        Self {
            present: HashMap::new(),
            ended: VecDeque::new(),
            injector: None,
            shared,
            user,
            resets,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.present.is_empty()
    }

    /// Whether we have seen that the kernel opened its connection, and it still has that.
    pub fn is_enrolled(&self, tuple: Tuple) -> bool {
        self.get(tuple).is_ok_and(|it| {
            it.estate.is_some() && it.socket().peer_address().is_some() && !it.has_strayed()
        })
    }

    pub fn is_parked(&self, tuple: Tuple) -> bool {
        self.parked(tuple).is_ok()
    }

    /// Those whose ends another process could have by now.
    pub fn vacant(&self) -> HashSet<Tuple> {
        (self
            .present
            .keys()
            .copied()
            .filter(|&tuple| !self.is_enrolled(tuple)))
        .collect()
    }

    fn get(&self, tuple: Tuple) -> sys::Result<&GuardedSocket<'a>> {
        self.present.get(&tuple).ok_or(Errno::PERM)
    }

    pub fn enrol(&mut self, tuple: Tuple, fd: OwnedFd, ledger: OwnedFd) -> Result<(), Failure> {
        // Only shared memory has seals, and reading any other file could block.
        rustix::fs::fcntl_get_seals(&ledger)?;
        let survey = |socket| {
            Ok((
                Connection::of(socket)?,
                Some((Estate::survey(socket)?, ledger)),
            ))
        };
        self.add(tuple, fd, survey)
    }

    /// The socket may be disconnected, halfway through a rebuild. It still shows its port.
    pub fn resume(&mut self, tuple: Tuple, fd: OwnedFd) -> Result<(), Failure> {
        self.add(tuple, fd, |socket| {
            let bound = socket
                .local_address()
                .filter(|bound| is_in_repair(socket) && bound.port() == tuple.ports()[0]);
            let bound = bound.ok_or(REPAIR_REFUSED)?;
            let [is_v4, has_v4_peer] = tuple.ends().map(|end| end.is_ipv4());
            if is_v4 != has_v4_peer || bound.is_ipv4() && !is_v4 || has_other_ends(socket, tuple) {
                return Err(REPAIR_REFUSED.into());
            }
            let [local, peer] = tuple.ends().map(|end| in_form_of(bound, end));
            Ok((Connection { local, peer }, None))
        })
    }

    fn add(
        &mut self,
        tuple: Tuple,
        fd: OwnedFd,
        survey: impl FnOnce(KernelSocket) -> Result<(Connection, Option<(Estate, OwnedFd)>), Failure>,
    ) -> Result<(), Failure> {
        let socket = KernelSocket(fd.as_raw_fd());
        let take = |file: &OwnedFd| Custody::take(self.shared, file).ok_or(REPAIR_REFUSED);
        let custody = take(&fd)?;
        let (connection, estate) = survey(socket)?;
        if connection.tuple() != tuple || self.present.contains_key(&tuple) {
            return Err(REPAIR_REFUSED.into());
        }
        if !is_here(socket) || !connection.is_within_privilege(socket) {
            return Err(Errno::PERM.into());
        }
        let custody = (
            custody,
            estate
                .as_ref()
                .map(|(_, ledger)| take(ledger))
                .transpose()?,
        );
        let guarded = GuardedSocket {
            fd,
            connection,
            estate,
            anchor: None,
            _place: self
                .shared
                .sockets
                .take(self.user)
                .ok_or(Reason::OutOfResources)?,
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
        // A transparent socket in repair mode would pass for a proof of privilege.
        let may_park = || {
            guarded.estate.is_some() && !guarded.has_strayed() && !is_transparent(guarded.socket())
        };
        if repair == Repair::On && !may_park() {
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

    fn parked(&self, tuple: Tuple) -> sys::Result<(Connection, KernelSocket)> {
        let guarded = self.get(tuple)?;
        (is_in_repair(guarded.socket()).then_some((guarded.connection, guarded.socket())))
            .ok_or(Errno::PERM)
    }

    pub fn anchor(&mut self, tuple: Tuple, anchor: OwnedFd) -> sys::Result<()> {
        // The process's end of our channel would hide its death.
        if KernelSocket(anchor.as_raw_fd())
            .option::<i32>((libc::SOL_SOCKET, libc::SO_TYPE))
            .is_ok()
        {
            return Err(Errno::PROTO);
        }
        self.present.get_mut(&tuple).ok_or(Errno::PERM)?.anchor = Some(anchor);
        Ok(())
    }

    /// The first step after a death. Dropping is the second.
    pub fn rebuild_all(&mut self) {
        self.present.values_mut().for_each(GuardedSocket::rebuild);
    }

    pub fn rebind(&self, tuple: Tuple) -> sys::Result<()> {
        self.parked(tuple)
            .and_then(|(connection, socket)| connection.rebind(socket))
    }

    pub fn reconnect(&self, tuple: Tuple) -> sys::Result<()> {
        self.parked(tuple)
            .and_then(|(connection, socket)| connection.reconnect(socket))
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
            .take_while(|(_, at)| at.elapsed() < INJECTION_GRACE)
            .map(|&(connection, _)| connection)
            .find(|connection| connection.tuple() == tuple)
    }
}

impl Drop for GuardedSockets<'_> {
    fn drop(&mut self) {
        for guarded in self.present.values() {
            guarded.finish(&self.resets);
        }
    }
}

fn has_other_ends(socket: KernelSocket, tuple: Tuple) -> bool {
    (socket.local_address().zip(socket.peer_address()))
        .is_some_and(|(local, peer)| Tuple::new(Protocol::Tcp, local, peer) != tuple)
}

/// An end as a socket with the address `bound` names it.
fn in_form_of(bound: SocketAddr, end: SocketAddr) -> SocketAddr {
    match bound {
        SocketAddr::V4(_) => end,
        SocketAddr::V6(v6) => {
            SocketAddrV6::new(as_ipv6(end.ip()), end.port(), 0, v6.scope_id()).into()
        }
    }
}
