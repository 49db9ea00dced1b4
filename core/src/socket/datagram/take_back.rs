//! Moving datagrams from a ring into a kernel socket.

use std::net::IpAddr;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use rustix::net::SocketType;

use super::reinjection::Reinjector;
use super::segments::Run;
use super::source::{Queue, RxSource};
use crate::handover::{SourcePhase, Unread};
use crate::proto::{FlowKey, Protocol};
use crate::ring::Transport;
use crate::ring::local::{InheritedChannel, LocalChannel, peer_owner};
use crate::shm::datagram::{Envelope, Queued};
use crate::shm::queues::Half;
use crate::shm::{ReaderPhase, WriterPhase};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::PrivateFd;
use crate::sys::span::Span;
use crate::sys::{Errno, address, message};

/// Sends through `kernel` what the partner has not read. Without one, such as while that holds an
/// unfinished datagram, the partner reads on from the ring. Returns the socket's pending error, if
/// this has used it up.
pub fn close(
    channel: &LocalChannel,
    kernel: Option<KernelSocket>,
    unread: Unread,
) -> Option<Errno> {
    // Sent to a socket that is gone, they would draw errors that Linux had no cause for.
    let is_wanted = channel.partner_reading() != ReaderPhase::Discarding
        && !channel.transport.is_partner_gone();
    let mut met_error = None;
    if let Some(kernel) = kernel.filter(|_| is_wanted) {
        let mut resender = Resender::new(kernel, channel.key());
        channel.take_back_datagrams(|queued| resender.push(&queued));
        met_error = resender.finish();
    }
    channel.close(match unread {
        Unread::Close => ReaderPhase::Discarding,
        _ => ReaderPhase::Stopped,
    });
    met_error
}

/// The same for a channel whose driver is stopped or dead.
pub fn close_inherited(channel: &InheritedChannel, kernel: KernelSocket) {
    let [outgoing, incoming] = [channel.outgoing(), channel.incoming()];
    let is_wanted = |queue: &Half| queue.cursors().reader_phase() != ReaderPhase::Discarding;
    channel.stop();
    // A sender that is still there has its port, and takes its datagrams back itself.
    if incoming.cursors().has_unread()
        && is_wanted(&incoming)
        && let Ok((stand_in, key)) = stand_in_for_peer(&channel.key)
    {
        resend_seized(&incoming, KernelSocket(stand_in.number()), &key);
    } else if outgoing.cursors().writer_phase() != WriterPhase::Closed
        && is_wanted(&outgoing)
        && peer_owner(&channel.key).is_ok()
    {
        resend_seized(&outgoing, kernel, &channel.key);
    }
}

fn resend_seized(queue: &Half, socket: KernelSocket, key: &FlowKey) {
    if let Ok(seized) = queue.cursors().seize(queue.capacity()) {
        let mut resender = Resender::new(socket, key);
        (queue.frozen_datagrams(seized.ranges)).for_each(|queued| resender.push(&queued));
        resender.finish();
        queue.cursors().finish_take_back(seized.end);
    }
}

/// A socket with the address of a local sender that is gone, and the flow as that sees it.
fn stand_in_for_peer(key: &FlowKey) -> Result<(PrivateFd, FlowKey), Errno> {
    let peer = key.remote().ok_or(Errno::NOTCONN)?;
    let socket = PrivateFd::socket(address::family(peer.ip()), SocketType::DGRAM, None)?;
    socket.with(|fd| rustix::net::bind(fd, &peer))?;
    Ok((socket, FlowKey::connected(Protocol::Udp, peer, key.local())))
}

fn reinjector_of(source: &RxSource, kernel: KernelSocket) -> Option<Reinjector<'_>> {
    match &source.queue {
        Queue::Nic(ring, _) => Some(Reinjector::new(ring, &source.claim, kernel)),
        Queue::Local(_) => None,
    }
}

/// Puts what a source holds where another process can read it. Returns how many it has dropped.
pub fn pass_to_kernel(source: &RxSource, kernel: KernelSocket, may_drop: bool) -> u64 {
    let stand_in = (source.channel()).and_then(|channel| stand_in_for_peer(channel.key()).ok());
    let (mut reinjector, mut dropped) = (reinjector_of(source, kernel), 0);
    while let Ok(Some(queued)) = source.front() {
        let is_passed_on = match (&mut reinjector, &stand_in) {
            (Some(reinjector), _) => reinjector.inject(&queued),
            (_, Some((socket, key))) => {
                let socket = KernelSocket(socket.number());
                resend(socket, key, &queued.envelope, queued.payload).is_ok()
            }
            (_, None) => false,
        };
        if !is_passed_on && !may_drop || source.pop(&queued).is_err() {
            break;
        }
        dropped += u64::from(!is_passed_on);
    }
    dropped
}

/// Moves what an open NIC source holds to the kernel socket, where it is read before the rest.
pub fn pass_on_backlog(source: &RxSource, kernel: KernelSocket) {
    let Some(mut reinjector) = reinjector_of(source, kernel) else {
        return;
    };
    let end = source.queue.arrivals();
    while source.phase == SourcePhase::Open
        && source.queue.arrivals() - (source.queue.unread() as u64) < end
        && let Ok(Some(queued)) = source.front()
        && reinjector.inject(&queued)
        && source.pop(&queued).is_ok()
    {
        source.backlog.update(|backlog| backlog + 1);
    }
}

/// Repeats the sends of a local flow through the kernel.
struct Resender<'a> {
    socket: KernelSocket,
    key: &'a FlowKey,
    run: Option<Run>,
    /// The socket's pending error, if a send has used it up.
    met_error: Option<Errno>,
}

impl<'a> Resender<'a> {
    fn new(socket: KernelSocket, key: &'a FlowKey) -> Self {
        Self {
            socket,
            key,
            run: None,
            met_error: None,
        }
    }

    fn push(&mut self, queued: &Queued<'_>) {
        if self.run.as_mut().is_some_and(|run| run.extend(queued)) {
            return;
        }
        self.end_run();
        match queued.envelope.has_next_segment() {
            true => self.run = Some(Run::new(queued)),
            false => _ = self.send(&queued.envelope, queued.payload),
        }
    }

    fn end_run(&mut self) {
        if let Some(Run { first, bytes, .. }) = self.run.take()
            && !self.send(&first, bytes[..].into())
        {
            // The MTU may have shrunk, and only a single datagram can be fragmented.
            for segment in bytes.chunks(first.payload_len().max(1)) {
                let envelope = Envelope::new(segment.len(), first.ttl(), first.tos());
                self.send(&envelope, segment.into());
            }
        }
    }

    fn send(&mut self, envelope: &Envelope, payload: Span<'_>) -> bool {
        let send = || resend(self.socket, self.key, envelope, payload);
        let Err(error) = send() else {
            return true;
        };
        let is_sent = send().is_ok();
        if is_sent && error != Errno::AGAIN {
            self.met_error = Some(error);
        }
        is_sent
    }

    fn finish(mut self) -> Option<Errno> {
        self.end_run();
        self.met_error
    }
}

/// Sends datagrams of the local flow `key` through the kernel, with the size and the headers of
/// `envelope`, whatever the socket's options are.
fn resend(
    socket: KernelSocket,
    key: &FlowKey,
    envelope: &Envelope,
    payload: Span<'_>,
) -> Result<usize, Errno> {
    let [ttl, tos] = [envelope.ttl(), envelope.tos()].map(|byte| i32::from(byte).to_ne_bytes());
    let (level, names, source) = match key.local().ip() {
        IpAddr::V4(v4) => (
            IPPROTO_IP,
            [libc::IP_PKTINFO, libc::IP_TTL, libc::IP_TOS],
            [[0; 4], v4.octets(), [0; 4]].concat(),
        ),
        IpAddr::V6(v6) => (
            IPPROTO_IPV6,
            [libc::IPV6_PKTINFO, libc::IPV6_HOPLIMIT, libc::IPV6_TCLASS],
            [&v6.octets()[..], &[0; 4]].concat(),
        ),
    };
    let is_segmented = payload.len() > envelope.payload_len();
    let segment_size = (envelope.payload_len() as u16 * u16::from(is_segmented)).to_ne_bytes();
    let controls = [
        ((level, names[0]), &source[..]),
        ((level, names[1]), &ttl),
        ((level, names[2]), &tos),
        ((libc::IPPROTO_UDP, libc::UDP_SEGMENT), &segment_size),
    ];
    let peer = key.remote().ok_or(Errno::NOTCONN)?;
    message::send_datagram(socket, payload, peer, &controls)
}
