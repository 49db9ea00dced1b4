//! UDP sockets.
//!
//! The kernel socket stays bound and keeps getting whatever no ring takes. Receiving merges it with
//! any number of **feeds**: a local sender's channel, or an inbox on a NIC ring. Sending picks an
//! **outlet** for each destination.

mod ancillary;
mod claim;
pub mod control;
mod destination;
mod feed;
mod give_back;
mod group_filter;
mod local;
mod lookout;
mod memberships;
mod options;
mod outlet;
mod plan;
mod probe;
mod receive;
mod send;
mod shortcut;
mod steer;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use receive::ReceiveDatagrams;
pub use send::SendDatagrams;

use self::destination::Destination;
use self::feed::{Feed, Feeds};
use self::lookout::Lookout;
use self::options::Options;
use self::outlet::{LastWay, Outlet};
use self::receive::Source;
use super::courtship::Courtship;
use super::link::{FlowSink, Link};
use super::options::Blocking;
use super::pool::Handle;
use super::schedule::Schedule;
use super::state::Socket;
use crate::stats::{Path, Reason, SocketCounter};
use crate::sys::clock::Moment;
use crate::sys::network;

/// What we keep of a UDP socket once it has been used. A forked child starts afresh.
pub(super) struct Datagrams {
    /// Present while there are feeds. It is replaced whenever they change.
    pub link: Option<Arc<Link<Feeds>>>,
    sink: Arc<FlowSink>,
    options: Option<Arc<Options>>,
    pub blocking: Option<Blocking>,
    /// Counts give-backs, so that work begun before one is not finished after it.
    revision: u64,
    /// Only a socket that is read through us may have datagrams taken from the kernel.
    has_received: bool,
    courtships: Vec<Courtship>,
    /// The interfaces for which the service thread is installing steering rules.
    steering_asked: Vec<u32>,
    outlets: FxHashMap<Destination, Outlet>,
    /// It has to go whenever an outlet or the options change.
    last_way: Option<LastWay>,
    /// Sends are counted here first, so that a quiet socket pays for no outlet.
    send_schedule: Schedule,
    /// Searches for a way that find none get only a small share of the time.
    next_search: Moment,
    /// Where the datagram lies that the program has peeked at.
    peeked: Option<Source>,
    /// The feed whose turn it is.
    turn: usize,
    pub lookout: Lookout,
    errors_checked: Moment,
    /// The last send had MSG_MORE.
    is_unfinished: bool,
}

impl Datagrams {
    #[cold]
    fn new(handle: Handle<Socket>) -> Box<Self> {
        Box::new(Self {
            link: None,
            sink: FlowSink::new(handle),
            options: None,
            blocking: None,
            revision: 0,
            has_received: false,
            courtships: Vec::new(),
            steering_asked: Vec::new(),
            outlets: FxHashMap::default(),
            last_way: None,
            send_schedule: Schedule::default(),
            next_search: Moment::now(),
            peeked: None,
            turn: 0,
            lookout: Lookout::new(Moment::now()),
            errors_checked: Moment::now(),
            is_unfinished: false,
        })
    }
}

impl Socket {
    #[inline(always)]
    fn datagrams(&mut self) -> &mut Datagrams {
        self.datagrams
            .get_or_insert_with(|| Datagrams::new(self.handle))
    }

    #[inline]
    fn feeds(&self) -> &[Arc<Feed>] {
        let link = self
            .datagrams
            .as_ref()
            .and_then(|state| state.link.as_ref());
        link.map_or(&[], |link| &link.channel.0)
    }

    #[inline]
    pub(super) fn sole_feed(&self) -> Option<&Feed> {
        match self.feeds() {
            [only] => Some(only),
            _ => None,
        }
    }

    #[inline]
    fn options(&mut self) -> &Arc<Options> {
        if self.datagrams().options.is_none() {
            self.read_options();
        }
        self.datagrams().options.as_ref().expect("just read")
    }

    #[cold]
    fn read_options(&mut self) {
        let (kernel, options) = (self.kernel(), Options::of(self.kernel()));
        self.set_addresses(kernel.local_address(), kernel.peer_address());
        self.datagrams().last_way = None;
        self.datagrams().options = Some(Arc::new(options));
        self.datagrams().blocking = Some(Blocking::of(kernel));
    }

    /// Called at the start of every send and receive.
    #[inline(always)]
    pub(super) fn begin_datagrams(&mut self) {
        self.claim();
        if !self.are_datagrams_steady() {
            self.advance_courtships();
            self.review_feeds();
            self.invite_senders();
        }
    }

    /// Whether there is no pairing or give-back to move on.
    #[inline(always)]
    fn are_datagrams_steady(&self) -> bool {
        (self.datagrams.as_deref()).is_none_or(|state| state.courtships.is_empty())
            && self.feeds().iter().all(|feed| feed.is_steady())
    }

    /// Whether anything may be borrowed, with the options as they are now.
    fn check_datagrams_borrowable(&mut self) -> Result<Arc<Options>, Reason> {
        if let Some(reason) = self.pinned {
            return Err(reason);
        }
        self.check_holders()?;
        if self.options().local.port() == 0 {
            self.read_options();
        }
        // Routes and rings are those of the calling thread's namespace.
        if self.options().namespace != network::namespace() {
            return Err(Reason::NoNicRing);
        }
        match self.options() {
            options if options.local.port() == 0 => Err(Reason::NotBusy),
            options if !options.is_plain => Err(Reason::SocketOption),
            options => Ok(Arc::clone(options)),
        }
    }

    /// Counts what has not fitted, which a program that does not read would never get to.
    pub(super) fn count_feed_drops(&self) {
        for feed in self.feeds() {
            self.count(SocketCounter::DroppedQueueFull, feed.take_drops());
        }
    }

    /// Shows the ring that carries any of the socket's flows, or else `reason`.
    fn show_path_or(&mut self, reason: Reason) {
        let by_feed = self.feeds().iter().find_map(|feed| feed.path());
        let path: Option<Path> =
            by_feed.or_else(|| self.datagrams().outlets.values().find_map(Outlet::path));
        self.show(path.ok_or(reason));
    }
}

/// The address as rings and routes have it.
#[inline]
fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(v4) => (v4, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}
