//! Taking a connection's state out of its kernel socket with TCP_REPAIR.

use std::ffi::c_int;
use std::sync::Arc;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use linux_raw_sys::net;

use super::blueprint::{
    Blueprint, KEEPALIVE, LARGEST_SEGMENT, NO_QUEUE, QUEUE, RECEIVE_BUFFER_LOCK, RECEIVE_QUEUE,
    REUSE_ADDRESS, SEND_QUEUE, SEQUENCE, WINDOW,
};
use super::take_back;
use crate::guardian::{self, GuardedSocket, REPAIR_REFUSED, Repair};
use crate::handover::Refusal;
use crate::proto::tcp::{Engine, Snapshot, Terms, Window};
use crate::shm::ledger::{LARGEST_CIRCLE, Ledger, Phase};
use crate::socket::options::{BUFFER_LOCKS, RECEIVE_BUFFER, SEND_BUFFER};
use crate::socket::timestamps::Timestamps;
use crate::stats::Reason;
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::poll::{BROKEN, PEER_SHUT_DOWN, URGENT};
use crate::sys::private_fd::PrivateFd;
use crate::sys::tcp_info::TcpInfo;
use crate::sys::{Errno, Result, allocator};

const SEND_BUFFER_LOCK: c_int = net::SOCK_SNDBUF_LOCK as c_int;

/// What automatic tuning may grow a buffer to. A flow that needs more is bulk.
const TUNED_RECEIVE_BUFFER: usize = 512 << 10;
const TUNED_SEND_BUFFER: usize = 2 << 20;
/// A peek at the send queue also shows what is acknowledged of its first segment.
const PEEK_SLACK: usize = 64 << 10;

/// Whether parking changes what getsockopt gives for this option.
pub fn is_disturbed(option: OptionName) -> bool {
    const REPAIR: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR);
    const FILTER: OptionName = (SOL_SOCKET, libc::SO_GET_FILTER);
    [REUSE_ADDRESS, LARGEST_SEGMENT, FILTER].contains(&option)
        || [REPAIR, QUEUE, SEQUENCE, WINDOW].contains(&option)
}

/// A reset in repair mode would be silent. If we cannot leave that, the guardian tells the peer.
pub fn reset(kernel: KernelSocket) {
    if is_parked(kernel) {
        let _ = Repair::OffWithoutProbe.apply(kernel);
    }
    kernel.reset();
}

pub fn is_parked(kernel: KernelSocket) -> bool {
    guardian::is_in_repair(kernel) && kernel.has_filter()
}

pub struct Parked {
    pub guarded: Arc<GuardedSocket>,
    pub blueprint: Blueprint,
    pub terms: Terms,
    /// As the kernel socket had it last, which a rebuild makes it forget.
    pub info: TcpInfo,
}

impl Parked {
    /// The steering rule is installed. After a failure the socket is as it was.
    pub async fn park(
        guarded: Arc<GuardedSocket>,
        kernel: KernelSocket,
        blueprint: Blueprint,
        info: TcpInfo,
        ledger: &PrivateFd,
    ) -> std::result::Result<(Self, Snapshot, Ledger), Refusal> {
        let terms = terms_of(kernel, &info).map_err(|_| Reason::OutOfResources)?;
        let mut parked = Self {
            guarded,
            blueprint,
            terms,
            info,
        };
        // A segment may have passed the NIC just before its rule.
        (parked.guarded.drop_input(kernel).await).map_err(|_| REPAIR_REFUSED)?;
        // The parked socket's timers must find nothing to send.
        let _ = kernel.set_option((IPPROTO_TCP, libc::TCP_QUICKACK), 1);
        let _ = kernel.set_option(KEEPALIVE, 0);
        match parked.read_state(kernel, ledger).await {
            Ok((snapshot, ledger)) => Ok((parked, snapshot, ledger)),
            Err(error) => {
                let _ = kernel.remove_filter();
                let _ = parked
                    .blueprint
                    .leave_repair(&parked.guarded, kernel, Repair::Off)
                    .await;
                kernel.push();
                Err(match error {
                    Errno::NOTCONN => Reason::Closing.into(),
                    Errno::NOBUFS => Reason::Bulk.into(),
                    Errno::NOMEM => Reason::OutOfResources.into(),
                    Errno::BUSY => Reason::SocketOption.into(),
                    _ => REPAIR_REFUSED,
                })
            }
        }
    }

    async fn read_state(
        &mut self,
        kernel: KernelSocket,
        file: &PrivateFd,
    ) -> Result<(Snapshot, Ledger)> {
        self.guarded.set_repair(kernel, Repair::On).await?;
        // A segment may be past the filter too. What the kernel took from now on would be lost.
        let window: Window = kernel.option(WINDOW)?;
        kernel.set_option(WINDOW, closed(window))?;
        let recorded = self.read_queues(kernel, window).and_then(|snapshot| {
            let (capacities, mss_clamp) = (
                Engine::capacities(&self.terms, &snapshot),
                self.blueprint.mss_clamp,
            );
            let ledger = Ledger::open(file, capacities, mss_clamp, &snapshot.standing())?;
            ledger.set_phase(Phase::Ledger);
            Ok((snapshot, ledger))
        });
        recorded.inspect_err(|_| {
            let _ = kernel.set_option(QUEUE, NO_QUEUE);
            let _ = kernel.set_option(WINDOW, window);
        })
    }

    fn read_queues(&mut self, kernel: KernelSocket, window: Window) -> Result<Snapshot> {
        if kernel.events(PEER_SHUT_DOWN | URGENT) != 0 || hides_bytes_behind_mark(kernel)? {
            return Err(Errno::NOTCONN);
        }
        if Timestamps::of(kernel).owe_reports(kernel) {
            return Err(Errno::BUSY);
        }
        self.terms.send_buffer = self.terms.send_buffer.min(returnable(kernel, window)?);
        if kernel.outgoing()? as usize > self.terms.send_buffer {
            return Err(Errno::NOBUFS);
        }
        self.info = kernel.tcp_info()?;
        self.blueprint.mss_clamp = kernel.option(LARGEST_SEGMENT)?;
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
        let timestamp = self.blueprint.read_clock(kernel)?;
        // Reads and writes behind our back then fail.
        if outgoing.is_empty() {
            kernel.set_option(QUEUE, NO_QUEUE)?;
        }
        // One may have come meanwhile, if this is the service thread.
        if kernel.outgoing()? as usize > outgoing.len() {
            return Err(Errno::AGAIN);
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
        (self
            .blueprint
            .rebuild(&self.guarded, kernel, &emptied(taken)))
        .await
    }

    /// The same with no guardian, for a socket that one has left half rebuilt.
    pub fn idle(&self, kernel: KernelSocket, taken: &Snapshot) -> Result<()> {
        // Some kernels count it as a privilege. The steering rule keeps segments away without it.
        let _ = kernel.drop_all_input();
        let _ = kernel.set_option(KEEPALIVE, 0);
        (self.blueprint).rebuild_on_any_port(self.guarded.connection, kernel, &emptied(taken))
    }

    /// Whether something other than us has ended the parked socket's connection.
    pub fn is_broken(kernel: KernelSocket) -> bool {
        kernel.events(PEER_SHUT_DOWN) & (PEER_SHUT_DOWN | BROKEN) != 0
    }
}

fn emptied(taken: &Snapshot) -> Snapshot {
    Snapshot {
        send_unacknowledged: (taken.send_unacknowledged).wrapping_add(taken.sent as u32),
        receive_next: taken.receive_next,
        window: closed(taken.window),
        timestamp: taken.timestamp,
        ..Snapshot::default()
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
        Ok((size / 2)
            .max(if locks & lock == 0 { grown } else { 0 })
            .min(LARGEST_CIRCLE / 2))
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
