//! Putting a dead partner's bytes into our kernel socket, for a reader that knows only that.
//!
//! Only the peer's socket could send them, and that is closed. So ours is connected anew, to a
//! stand-in that sends them and ends the stream as the peer did. Every holder shares the change.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::net::{Shutdown, SocketFlags, SocketType};

use super::route::Egress;
use super::take_back;
use crate::handover::Refill;
use crate::proto::FlowKey;
use crate::ring::local::{leads_to, peer_owner};
use crate::shm::QueueError;
use crate::shm::queue::Cursors;
use crate::shm::queues::Half;
use crate::socket::base::Base;
use crate::socket::buffers;
use crate::stats::Reason;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{Events, PEER_SHUT_DOWN};
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result, address, spin_until};

/// Loopback delivers within the call, unless the kernel has put its work off.
const DELIVERY_LIMIT: Duration = Duration::from_millis(50);

/// `unread` has the bytes that come before the queue's. It gets those too, and keeps them all unless
/// they have been delivered.
pub(super) fn refill(base: &mut Base, key: &FlowKey, queue: &Half, unread: &mut Vec<u8>) -> Refill {
    let (kernel, cursors) = (base.kernel(), queue.cursors());
    let ending = match Ending::of(kernel, key, cursors) {
        Ok(ending) => ending,
        Err(outcome) => return outcome,
    };
    let is_peer_here = key.local().ip().is_loopback() || Egress::leads_to_this_host(base);
    let beside_peer = base.peer().filter(|_| is_peer_here).and_then(listen_beside);
    let ending = match (&beside_peer, ending) {
        (None, Ending::Closed) => Ending::Detached,
        _ => ending,
    };
    let elsewhere = || {
        let local = base.local()?;
        listen_beside(local).or_else(|| listen_beside(loopback_like(local)))
    };
    let Some(listener) = beside_peer.or_else(elsewhere) else {
        return Refill::Impossible;
    };
    let seized = match cursors.seize(queue.capacity()) {
        Ok(seized) => Some(seized),
        Err(QueueError::TakenBack) if cursors.is_being_taken_back() => return Refill::NotYet,
        Err(QueueError::TakenBack) => None,
        Err(QueueError::Corrupt) => return Refill::Impossible,
    };
    for range in seized.iter().flat_map(|it| it.ranges.clone()) {
        queue.span(range).into_span().append_to(unread);
    }
    let link = base.link().cloned();
    let _transit = link.as_ref().map(|link| link.begin_transit());
    let outcome = match unread.is_empty() {
        true => Ok(()),
        false => deliver(base, &listener, unread, ending),
    };
    match outcome {
        Ok(()) => unread.clear(),
        // Before any other holder is told that the take-back is over.
        Err(_) => kernel.reset(),
    }
    seized.inspect(|seized| cursors.finish_take_back(seized.end));
    outcome.map_or(Refill::Impossible, |()| Refill::Done)
}

/// How the peer has ended the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Closed,
    /// The same, after we had shut our sending down.
    BothClosed,
    /// The same, and the socket is left with no peer. A stand-in for another network namespace has
    /// our own address, which a program might trust.
    Detached,
    Reset,
}

impl Ending {
    fn of(kernel: KernelSocket, key: &FlowKey, queue: &Cursors) -> Result<Self, Refill> {
        let switch_at = queue.kernel_bytes().unwrap_or(0);
        let events = kernel.events(PEER_SHUT_DOWN);
        let info = kernel.tcp_info().map_err(|_| Refill::Impossible)?;
        let has = |event: i16| events & event as Events != 0;
        // A FIN counts as one, even if it came after `events`. A reset of ours has cleared the count.
        let received = info.bytes_received;
        let is_whole = received >= switch_at || queue.has_been_read();
        if received > switch_at + 1 {
            return Err(Refill::Impossible);
        }
        let is_held = || peer_owner(key).is_ok_and(|owner| owner.inode != 0);
        match (has(libc::POLLERR), has(libc::POLLHUP)) {
            _ if events == 0 || info.is_established() || is_held() => Err(Refill::NotYet),
            _ if !is_whole => Err(Refill::Impossible),
            (true, _) => Ok(Self::Reset),
            (_, true) => Ok(Self::BothClosed),
            _ => Ok(Self::Closed),
        }
    }
}

fn loopback_like(address: SocketAddr) -> SocketAddr {
    let ip: IpAddr = match address.ip() {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(v6) if v6.to_ipv4_mapped().is_some() => {
            Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()
        }
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    };
    (ip, 0).into()
}

/// On another port, since the given one may be a server's. Fails where NAT would turn us to another
/// listener, as a sidecar's redirect can.
fn listen_beside(mut place: SocketAddr) -> Option<PrivateFd> {
    let family = address::family(place.ip());
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let open = || rustix::net::socket_with(family, SocketType::STREAM, flags, None);
    let listener = PrivateFd::open(open).ok()?;
    place.set_port(0);
    let listening = listener.with(|fd| {
        // The address may be an IPv4-mapped one.
        let _ = rustix::net::sockopt::set_ipv6_v6only(fd, false);
        rustix::net::bind(fd, &place)?;
        // One place is for the SYN below.
        rustix::net::listen(fd, 2)
    });
    let mut bound = listening
        .ok()
        .and(KernelSocket(listener.number()).local_address())?;
    if bound.ip().to_canonical().is_ipv4() {
        bound.set_ip(bound.ip().to_canonical());
    }
    (leads_to([bound; 2], bound) != Err(Errno::PERM)).then_some(listener)
}

fn deliver(base: &mut Base, listener: &PrivateFd, unread: &mut [u8], ending: Ending) -> Result<()> {
    let kernel = base.kernel();
    let mut earlier = vec![0; kernel.unread()? as usize];
    if !earlier.is_empty() && kernel.peek(&mut earlier)? < earlier.len() {
        return Err(Errno::AGAIN);
    }
    base.note_refill();
    base.keep_on_kernel(Reason::PeerDied);
    kernel.disconnect()?;
    kernel.take_error();
    buffers::grow_receive_buffer(kernel, 2 * (earlier.len() + unread.len()));
    let address = listener.with_socket(|it| it.local_address().ok_or(Errno::INVAL))?;
    connect_at_once(kernel, address)?;
    let stand_in = {
        let mut registry = Registry::lock();
        let accepted = rustix::net::accept_with(registry.borrow(listener)?, SocketFlags::CLOEXEC)?;
        registry.adopt(accepted)?
    };
    // `write` opens a descriptor of its own the first time, which it may not do inside `with`.
    let stand_in = (KernelSocket(stand_in.number()), stand_in);
    take_back::reset_on_close(stand_in.0);
    // Somebody else may have connected first.
    if stand_in.0.peer_address() != kernel.local_address() {
        return Err(Errno::PERM);
    }
    for bytes in [&earlier[..], unread] {
        if take_back::write(stand_in.0, bytes.into())? < bytes.len() {
            return Err(Errno::NOBUFS);
        }
    }
    if ending == Ending::Detached {
        stand_in
            .1
            .with(|fd| rustix::net::shutdown(fd, Shutdown::Write))?;
        let has_ended = || kernel.events(PEER_SHUT_DOWN) & PEER_SHUT_DOWN != 0;
        spin_until(DELIVERY_LIMIT, has_ended);
        has_ended().then_some(()).ok_or(Errno::TIMEDOUT)?;
        // After a FIN, a reset leaves the bytes and the end of file.
        stand_in.0.reset();
        spin_until(DELIVERY_LIMIT, || kernel.peer_address().is_none());
        kernel.take_error();
        return kernel
            .peer_address()
            .map_or(Ok(()), |_| Err(Errno::TIMEDOUT));
    }
    if ending != Ending::Reset {
        take_back::close_gently(stand_in.0);
    }
    if ending == Ending::BothClosed {
        kernel.with(|fd| rustix::net::shutdown(fd, Shutdown::Write))?;
    }
    Ok(())
}

/// Loopback connects within the call, unless a firewall drops the SYN.
fn connect_at_once(kernel: KernelSocket, address: SocketAddr) -> Result<()> {
    let usual = kernel.status_flags()?;
    kernel.with(|fd| rustix::fs::fcntl_setfl(fd, usual | OFlags::NONBLOCK))?;
    let connected = kernel.connect(address).or_else(|_| kernel.connect(address));
    kernel.with(|fd| rustix::fs::fcntl_setfl(fd, usual))?;
    connected
}
