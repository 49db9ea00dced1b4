//! Taking a connection's state out of its kernel socket with TCP_REPAIR, and putting it back.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::Arc;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use linux_raw_sys::net;

use super::take_back;
use crate::guardian::{self, GuardedSocket, REPAIR_REFUSED, Repair};
use crate::handover::Refusal;
use crate::proto::tcp::{Snapshot, Terms, Window};
use crate::socket::options::{BUFFER_LOCKS, RECEIVE_BUFFER, SEND_BUFFER};
use crate::stats::Reason;
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::poll::{BROKEN, PEER_SHUT_DOWN, URGENT};
use crate::sys::tcp_info::TcpInfo;
use crate::sys::{Errno, Result, allocator};

const KEEPALIVE: OptionName = (SOL_SOCKET, libc::SO_KEEPALIVE);
const REUSE_ADDRESS: OptionName = (SOL_SOCKET, libc::SO_REUSEADDR);
const PENDING_ERROR: OptionName = (SOL_SOCKET, libc::SO_ERROR);
const LARGEST_SEGMENT: OptionName = (IPPROTO_TCP, libc::TCP_MAXSEG);
const QUEUE: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR_QUEUE);
const SEQUENCE: OptionName = (IPPROTO_TCP, libc::TCP_QUEUE_SEQ);
const WINDOW: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR_WINDOW);
const TIMESTAMP: OptionName = (IPPROTO_TCP, libc::TCP_TIMESTAMP);

const NO_QUEUE: c_int = net::TCP_NO_QUEUE as c_int;
const RECEIVE_QUEUE: c_int = net::TCP_RECV_QUEUE as c_int;
const SEND_QUEUE: c_int = net::TCP_SEND_QUEUE as c_int;
const SEND_BUFFER_LOCK: c_int = net::SOCK_SNDBUF_LOCK as c_int;
const RECEIVE_BUFFER_LOCK: c_int = net::SOCK_RCVBUF_LOCK as c_int;

/// What automatic tuning may grow a buffer to. A flow that needs more is bulk.
const TUNED_RECEIVE_BUFFER: usize = 512 << 10;
const TUNED_SEND_BUFFER: usize = 2 << 20;
/// A peek at the send queue also shows what is acknowledged of its first segment.
const PEEK_SLACK: usize = 64 << 10;

/// Whether parking changes what getsockopt gives for this option.
pub fn is_disturbed(option: OptionName) -> bool {
    const REPAIR: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR);
    const FILTER: OptionName = (SOL_SOCKET, libc::SO_GET_FILTER);
    [KEEPALIVE, REUSE_ADDRESS, LARGEST_SEGMENT, FILTER].contains(&option)
        || [REPAIR, QUEUE, SEQUENCE, WINDOW].contains(&option)
}

/// Ends a connection whose borrower has died with no guardian to do so.
pub fn reset_if_orphaned(kernel: KernelSocket) {
    if guardian::is_in_repair(kernel) && kernel.has_filter() {
        let _ = Repair::OffWithoutProbe.apply(kernel);
        kernel.reset();
    }
}

pub struct Parked {
    pub guarded: Arc<GuardedSocket>,
    peer: SocketAddr,
    pub terms: Terms,
    pub path_mtu: u32,
    /// The bytes that the kernel had received and had acknowledged, which a rebuild makes it forget.
    pub counts: [u64; 2],
    /// The peer's MSS option.
    mss_clamp: c_int,
    usual: [(OptionName, c_int); 2],
}

impl Parked {
    /// The steering rule is installed. After a failure the socket is as it was.
    pub async fn park(
        guarded: Arc<GuardedSocket>,
        kernel: KernelSocket,
        peer: SocketAddr,
        info: &TcpInfo,
    ) -> std::result::Result<(Self, Snapshot), Refusal> {
        let mut parked = Self {
            guarded,
            peer,
            terms: terms_of(kernel, info).map_err(|_| Reason::OutOfResources)?,
            path_mtu: info.path_mtu,
            counts: [0; 2],
            mss_clamp: 0,
            usual: [KEEPALIVE, REUSE_ADDRESS].map(|name| (name, kernel.option(name).unwrap_or(0))),
        };
        // A segment may have passed the NIC just before its rule.
        (parked.guarded.drop_input(kernel).await).map_err(|_| REPAIR_REFUSED)?;
        // The parked socket's timers must find nothing to send.
        let _ = kernel.set_option((IPPROTO_TCP, libc::TCP_QUICKACK), 1);
        let _ = kernel.set_option(KEEPALIVE, 0);
        match parked.read_state(kernel, info).await {
            Ok(snapshot) => Ok((parked, snapshot)),
            Err(error) => {
                let _ = kernel.remove_filter();
                let _ = parked.leave_repair(kernel, Repair::Off).await;
                kernel.push();
                Err(match error {
                    Errno::NOTCONN => Reason::Closing.into(),
                    Errno::NOBUFS => Reason::Bulk.into(),
                    Errno::NOMEM => Reason::OutOfResources.into(),
                    _ => REPAIR_REFUSED,
                })
            }
        }
    }

    async fn read_state(&mut self, kernel: KernelSocket, info: &TcpInfo) -> Result<Snapshot> {
        self.guarded.set_repair(kernel, Repair::On).await?;
        // A segment may be past the filter too. What the kernel took from now on would be lost.
        let window: Window = kernel.option(WINDOW)?;
        kernel.set_option(WINDOW, closed(window))?;
        self.read_queues(kernel, info, window).inspect_err(|_| {
            let _ = kernel.set_option(QUEUE, NO_QUEUE);
            let _ = kernel.set_option(WINDOW, window);
        })
    }

    fn read_queues(
        &mut self,
        kernel: KernelSocket,
        info: &TcpInfo,
        window: Window,
    ) -> Result<Snapshot> {
        if kernel.events(PEER_SHUT_DOWN | URGENT) != 0 || hides_bytes_behind_mark(kernel)? {
            return Err(Errno::NOTCONN);
        }
        self.terms.send_buffer = self.terms.send_buffer.min(returnable(kernel, window)?);
        if kernel.outgoing()? as usize > self.terms.send_buffer {
            return Err(Errno::NOBUFS);
        }
        self.counts = (kernel.tcp_info()).map(|now| [now.bytes_received, now.bytes_acked])?;
        self.mss_clamp = kernel.option(LARGEST_SEGMENT)?;
        kernel.set_option(QUEUE, RECEIVE_QUEUE)?;
        let receive_next = kernel.option(SEQUENCE)?;
        let unread_len = kernel.unread()? as usize;
        let unread = peek_last(kernel, unread_len, 0)?;
        if unread.len() != unread_len || kernel.option(SEQUENCE) != Ok(receive_next) {
            return Err(Errno::AGAIN);
        }
        // While this queue is selected nothing more is really sent, so `sent` is never too low.
        kernel.set_option(QUEUE, SEND_QUEUE)?;
        let (end, unsent): (u32, _) = (kernel.option(SEQUENCE)?, kernel.unsent()?);
        let outgoing = peek_last(kernel, kernel.outgoing()? as usize, PEEK_SLACK)?;
        // The kernel clears the lowest bit, and the clock must not go back.
        let read_clock = || kernel.option(TIMESTAMP).map(|clock: u32| clock | 1);
        let timestamp = info.has_timestamps().then(read_clock).transpose()?;
        // Reads and writes behind our back then fail.
        if outgoing.is_empty() {
            kernel.set_option(QUEUE, NO_QUEUE)?;
        }
        Ok(Snapshot {
            send_unacknowledged: end.wrapping_sub(outgoing.len() as u32),
            sent: outgoing.len().saturating_sub(unsent as usize),
            outgoing,
            receive_next,
            unread,
            window,
            timestamp,
        })
    }

    /// Empties the queues that `taken` has copied, so that they are neither resent nor reported.
    pub async fn vacate(&self, kernel: KernelSocket, taken: &Snapshot) -> Result<()> {
        if taken.outgoing.is_empty() && taken.unread.is_empty() {
            return Ok(());
        }
        let empty = Snapshot {
            send_unacknowledged: (taken.send_unacknowledged).wrapping_add(taken.sent as u32),
            receive_next: taken.receive_next,
            window: closed(taken.window),
            timestamp: taken.timestamp,
            ..Snapshot::default()
        };
        self.rebuild(kernel, &empty).await
    }

    /// Whether something other than us has ended the parked socket's connection.
    pub fn is_broken(kernel: KernelSocket) -> bool {
        kernel.events(PEER_SHUT_DOWN) & (PEER_SHUT_DOWN | BROKEN) != 0
    }

    /// Makes the connection anew, with all of `state` but its unsent bytes. It stays parked.
    pub async fn rebuild(&self, kernel: KernelSocket, state: &Snapshot) -> Result<()> {
        let local = kernel.local_address();
        let first_unread = state.receive_next.wrapping_sub(state.unread.len() as u32);
        // In repair mode, neither this nor the connect sends anything.
        kernel.disconnect()?;
        kernel.option::<c_int>(PENDING_ERROR)?;
        kernel.set_option(QUEUE, RECEIVE_QUEUE)?;
        kernel.set_option(SEQUENCE, first_unread)?;
        kernel.set_option(QUEUE, SEND_QUEUE)?;
        kernel.set_option(SEQUENCE, state.send_unacknowledged)?;
        let _ = kernel.set_option(LARGEST_SEGMENT, self.mss_clamp);
        self.guarded.rebind(kernel).await?;
        kernel.connect(self.peer)?;
        // Otherwise it would limit the next connection of this socket too.
        kernel.set_option(LARGEST_SEGMENT, 0)?;
        if kernel.local_address() != local {
            return Err(Errno::ADDRNOTAVAIL);
        }
        self.set_negotiated_options(kernel, state.timestamp)?;
        if take_back::write(kernel, state.outgoing[..state.sent].into())? < state.sent {
            return Err(Errno::NOBUFS);
        }
        refill_receive_queue(kernel, state)?;
        kernel.set_option(QUEUE, NO_QUEUE)?;
        let window = Window {
            // Any segment that is not old may update the window.
            snd_wl1: state.receive_next.wrapping_sub(1),
            max_window: state.window.max_window.max(state.window.snd_wnd),
            ..state.window
        };
        kernel.set_option(WINDOW, window)
    }

    fn set_negotiated_options(&self, kernel: KernelSocket, timestamp: Option<u32>) -> Result<()> {
        const OPTIONS: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR_OPTIONS);
        let [mss, window_scale, sack_permitted, timestamps] = [2u32, 3, 4, 8];
        let scales = u32::from(self.terms.send_scale) | u32::from(self.terms.receive_scale) << 16;
        kernel.set_option(OPTIONS, [mss, self.mss_clamp as u32, window_scale, scales])?;
        if self.terms.sack {
            kernel.set_option(OPTIONS, [sack_permitted, 0])?;
        }
        if let Some(clock) = timestamp {
            kernel.set_option(OPTIONS, [timestamps, 0])?;
            // An odd value would select a clock of microseconds.
            kernel.set_option(TIMESTAMP, clock.wrapping_add(1) & !1)?;
        }
        Ok(())
    }

    pub async fn leave_repair(&self, kernel: KernelSocket, how: Repair) -> Result<()> {
        let left = self.guarded.set_repair(kernel, how).await;
        for (name, value) in self.usual {
            let _ = kernel.set_option(name, value);
        }
        left
    }
}

fn closed(window: Window) -> Window {
    Window {
        rcv_wnd: 0,
        ..window
    }
}

fn terms_of(kernel: KernelSocket, info: &TcpInfo) -> Result<Terms> {
    let locks: c_int = kernel.option(BUFFER_LOCKS)?;
    // The kernel has to be able to take all of a buffer back, with its own bookkeeping on top.
    let capacity = |name, lock, tuned: usize| -> Result<usize> {
        let size = kernel.option::<c_int>(name)? as usize;
        let grown = tuned.min(take_back::largest_buffer(name)? / 3);
        Ok((size / 2).max(if locks & lock == 0 { grown } else { 0 }))
    };
    let [send_scale, receive_scale] = info.window_scales();
    Ok(Terms {
        mss: info.mss as u16,
        receive_mss: info.advertised_mss.min(info.mss) as u16,
        send_scale,
        receive_scale,
        sack: info.has_sack(),
        send_buffer: capacity(SEND_BUFFER, SEND_BUFFER_LOCK, TUNED_SEND_BUFFER)?,
        receive_buffer: capacity(RECEIVE_BUFFER, RECEIVE_BUFFER_LOCK, TUNED_RECEIVE_BUFFER)?,
        rtt: info.rtt.into(),
        rtt_variance: info.rtt_variance.into(),
        congestion_window: info.congestion_window,
        slow_start_threshold: info.slow_start_threshold,
    })
}

/// How many bytes the send queue can always take back. The kernel cuts them into pieces of between
/// a quarter and half of the largest window that it has seen.
fn returnable(kernel: KernelSocket, window: Window) -> Result<usize> {
    const OVERHEAD_PER_PIECE: usize = 1280;
    let size = kernel.option::<c_int>(SEND_BUFFER)? as usize;
    let limit = size.max(take_back::largest_buffer(SEND_BUFFER)?);
    let piece = (window.max_window as usize / 4).max(1);
    Ok(limit * piece / (piece + OVERHEAD_PER_PIECE))
}

/// FIONREAD and a peek stop at the place of an urgent byte, even once that has been read.
fn hides_bytes_behind_mark(kernel: KernelSocket) -> Result<bool> {
    const URGENT_INLINE: OptionName = (SOL_SOCKET, libc::SO_OOBINLINE);
    let (usual, visible): (c_int, _) = (kernel.option(URGENT_INLINE)?, kernel.unread()?);
    kernel.set_option(URGENT_INLINE, 1)?;
    let all = kernel.unread();
    kernel.set_option(URGENT_INLINE, usual)?;
    Ok(all? != visible)
}

/// The last `len` bytes of the selected queue, or all if it has fewer.
fn peek_last(kernel: KernelSocket, len: usize, slack: usize) -> Result<Vec<u8>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    let mut bytes = Vec::new();
    if !allocator::try_reserve(&mut bytes, len + slack) {
        return Err(Errno::NOMEM);
    }
    bytes.resize(len + slack, 0);
    let peeked = kernel.peek(&mut bytes)?;
    bytes.truncate(peeked);
    bytes.drain(..peeked.saturating_sub(len));
    Ok(bytes)
}

/// Enlarges the buffer as automatic tuning would, for the unread bytes and the open window.
fn refill_receive_queue(kernel: KernelSocket, state: &Snapshot) -> Result<()> {
    let (usual, locks): (c_int, c_int) =
        (kernel.option(RECEIVE_BUFFER)?, kernel.option(BUFFER_LOCKS)?);
    let is_locked = locks & RECEIVE_BUFFER_LOCK != 0;
    let wanted = state.unread.len() + state.window.rcv_wnd as usize;
    let size = (2 * wanted).min(take_back::largest_buffer(RECEIVE_BUFFER)?);
    let is_enlarged = size > usual as usize && !(is_locked && state.unread.is_empty());
    if is_enlarged {
        // The kernel doubles what it is given.
        kernel.set_option(RECEIVE_BUFFER, (size / 2) as c_int)?;
    }
    kernel.set_option(QUEUE, RECEIVE_QUEUE)?;
    let mut rest = &state.unread[..];
    while !rest.is_empty() {
        rest = &rest[kernel.send(rest)?..];
    }
    match is_enlarged {
        true if is_locked => kernel.set_option(RECEIVE_BUFFER, usual / 2),
        true => kernel.set_option(BUFFER_LOCKS, locks),
        false => Ok(()),
    }
}
