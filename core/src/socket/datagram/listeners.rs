//! Whether a socket here listens to a group that we send to. Only the kernel can loop a datagram
//! back, and no notice of a new listener is given, so we keep asking.

use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::claim;
use crate::ring::nic;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;
use crate::sys::sock_diag::UdpSocket;

/// How long before a finding lapses the service thread asks again.
const HEAD_START: Duration = Duration::from_millis(1);
/// Each takes about a hundredth of a core.
const MOST_PORTS: usize = 16;

static BINDS: AtomicU64 = AtomicU64::new(0);
static CENSUS: PerProcess<Mutex<Census>> = PerProcess::new();

/// One round of questions serves every sender of the process.
#[derive(Default)]
struct Census {
    binds: u64,
    until: Moment,
    /// By namespace and port.
    sockets: FxHashMap<(Option<u64>, u16), Vec<UdpSocket>>,
}

/// The finding that no socket here could receive from `source`.
#[derive(Clone, Copy)]
pub struct Unheard {
    namespace: Option<u64>,
    source: SocketAddr,
    /// [`BINDS`] as it stood.
    binds: u64,
    until: Moment,
}

/// A socket that has just been bound may need a group's datagrams looped back.
pub fn note_bind() {
    BINDS.fetch_add(1, Release);
}

impl Unheard {
    pub fn check(
        namespace: Option<u64>,
        source: SocketAddr,
        group: SocketAddr,
    ) -> Result<Self, Reason> {
        let (mut census, binds, now) = (lock(CENSUS.get()), BINDS.load(Acquire), Moment::now());
        if census.binds != binds || now + HEAD_START >= census.until {
            census.sockets.clear();
            (census.binds, census.until) = (binds, now + nic::TICK);
        }
        let (until, has_room) = (census.until, census.sockets.len() < MOST_PORTS);
        let sockets = match census.sockets.entry((namespace, group.port())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) if has_room => new.insert(claim::sockets_on(group.port())?),
            Entry::Vacant(_) => return Err(Reason::OutOfResources),
        };
        match (sockets.iter()).any(|socket| socket.could_receive(group.ip(), Some(source))) {
            true => Err(Reason::SharedPort),
            false => Ok(Self {
                namespace,
                source,
                binds,
                until,
            }),
        }
    }

    pub fn renew(self, group: SocketAddr) -> Result<Self, Reason> {
        Self::check(self.namespace, self.source, group)
    }

    pub fn renewal_due(&self) -> Moment {
        self.until.earlier_by(HEAD_START)
    }

    #[inline]
    pub fn has_lapsed(&self, now: Moment) -> bool {
        now >= self.until || self.binds != BINDS.load(Acquire)
    }
}
