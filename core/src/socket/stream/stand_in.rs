//! A local socket that plays a dead peer: ours is connected to it anew, and it sends the last bytes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::net::{RecvFlags, Shutdown, SocketFlags, SocketType};

use super::take_back;
use crate::ring::local::leads_to;
use crate::socket::base::Base;
use crate::socket::buffers;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::PerProcess;
use crate::sys::poll::PEER_SHUT_DOWN;
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result, address, lock, spin_until};

/// Loopback delivers within the call, unless the kernel has put its work off.
const DELIVERY_LIMIT: Duration = Duration::from_millis(50);
/// A busy server pairs many connections, and each look for a stand-in sends a SYN.
const REACH_MEMORY: Duration = Duration::from_secs(2);

/// The last address from which one was reached, and when.
static REACHED: PerProcess<Mutex<Option<(IpAddr, Moment)>>> = PerProcess::new();

/// How the peer has ended the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PeerEnding {
    Closed,
    /// The same, after we had shut our sending down.
    BothClosed,
    /// The same, and the socket is left with no peer. A stand-in for another network namespace has
    /// our own address, which a program might trust.
    Detached,
    Reset,
}

pub(super) struct StandIn {
    listener: PrivateFd,
}

impl StandIn {
    /// On another port, since the given one may be a server's. Fails where NAT would turn us to another
    /// listener, as a sidecar's redirect can.
    pub fn beside(mut place: SocketAddr) -> Option<Self> {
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
        (leads_to([bound; 2], bound) != Err(Errno::PERM)).then_some(Self { listener })
    }

    pub fn on_this_host(local: SocketAddr) -> Option<Self> {
        Self::beside(local).or_else(|| Self::beside(loopback_like(local)))
    }

    /// Fails if a socket with this address could reach none.
    pub fn check_reachable(local: SocketAddr) -> Result<(), Reason> {
        let (mut reached, now) = (lock(REACHED.get()), Moment::now());
        if reached.is_none_or(|(ip, at)| ip != local.ip() || now - at > REACH_MEMORY) {
            Self::on_this_host(local).ok_or(Reason::NoLoopback)?;
            *reached = Some((local.ip(), now));
        }
        Ok(())
    }

    /// The kernel socket has `received` so many bytes before the `unread` ones.
    pub fn deliver(
        &self,
        base: &mut Base,
        received: u64,
        unread: &mut [u8],
        ending: PeerEnding,
    ) -> Result<()> {
        let (kernel, listener) = (base.kernel(), &self.listener);
        let mut earlier = vec![0; kernel.unread()? as usize];
        // Another holder may be reading, and would get twice what we had only peeked at.
        if !earlier.is_empty() {
            let taken =
                kernel.with(|fd| rustix::net::recv(fd, &mut earlier[..], RecvFlags::DONTWAIT));
            earlier.truncate(taken.map_or(0, |(len, _)| len));
        }
        if kernel.unread()? > 0 {
            return Err(Errno::AGAIN);
        }
        // A peer's socket that lives may have sent more, which would belong behind ours.
        let info = kernel.tcp_info()?;
        if info.bytes_received > received + u64::from(info.received_fin()) {
            return Err(Errno::AGAIN);
        }
        base.note_readdressing();
        base.keep_on_kernel(Reason::PeerDied);
        kernel.disconnect()?;
        kernel.take_error();
        buffers::grow_receive_buffer(kernel, 2 * (earlier.len() + unread.len()));
        let address = listener.with_socket(|it| it.local_address().ok_or(Errno::INVAL))?;
        connect_at_once(kernel, address)?;
        let sender = {
            let mut registry = Registry::lock();
            let accepted =
                rustix::net::accept_with(registry.borrow(listener)?, SocketFlags::CLOEXEC)?;
            registry.adopt(accepted)?
        };
        // `write` opens a descriptor of its own the first time, which it may not do inside `with`.
        let sender = (KernelSocket(sender.number()), sender);
        take_back::reset_on_close(sender.0);
        // Somebody else may have connected first.
        if sender.0.peer_address() != kernel.local_address() {
            return Err(Errno::PERM);
        }
        for bytes in [&earlier[..], unread] {
            if take_back::write(sender.0, bytes.into())? < bytes.len() {
                return Err(Errno::NOBUFS);
            }
        }
        if ending == PeerEnding::Detached {
            sender
                .1
                .with(|fd| rustix::net::shutdown(fd, Shutdown::Write))?;
            let has_ended = || kernel.events(PEER_SHUT_DOWN) & PEER_SHUT_DOWN != 0;
            spin_until(DELIVERY_LIMIT, has_ended);
            has_ended().then_some(()).ok_or(Errno::TIMEDOUT)?;
            // After a FIN, a reset leaves the bytes and the end of file.
            sender.0.reset();
            spin_until(DELIVERY_LIMIT, || kernel.peer_address().is_none());
            kernel.take_error();
            return kernel
                .peer_address()
                .map_or(Ok(()), |_| Err(Errno::TIMEDOUT));
        }
        match ending {
            // It would drop what has yet to be sent.
            PeerEnding::Reset => spin_until(DELIVERY_LIMIT, || sender.0.unsent() == Ok(0)),
            _ => take_back::close_gently(sender.0),
        }
        if ending == PeerEnding::BothClosed {
            kernel.with(|fd| rustix::net::shutdown(fd, Shutdown::Write))?;
        }
        Ok(())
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

/// Loopback connects within the call, unless a firewall drops the SYN.
fn connect_at_once(kernel: KernelSocket, address: SocketAddr) -> Result<()> {
    let usual = kernel.status_flags()?;
    kernel.with(|fd| rustix::fs::fcntl_setfl(fd, usual | OFlags::NONBLOCK))?;
    let connected = kernel.connect(address).or_else(|_| kernel.connect(address));
    kernel.with(|fd| rustix::fs::fcntl_setfl(fd, usual))?;
    connected
}
