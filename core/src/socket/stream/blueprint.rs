//! Putting a connection's state back into its kernel socket with TCP_REPAIR.

use std::ffi::c_int;

use libc::{IPPROTO_IP, IPPROTO_TCP, SOL_SOCKET};
use linux_raw_sys::net;

use super::take_back;
use crate::guardian::{Connection, GuardedSocket, Repair};
use crate::proto::tcp::{Snapshot, Window};
use crate::socket::options::{BUFFER_LOCKS, RECEIVE_BUFFER};
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::tcp_info::TcpInfo;
use crate::sys::{Errno, Result};

pub(super) const KEEPALIVE: OptionName = (SOL_SOCKET, libc::SO_KEEPALIVE);
pub(super) const REUSE_ADDRESS: OptionName = (SOL_SOCKET, libc::SO_REUSEADDR);
pub(super) const LARGEST_SEGMENT: OptionName = (IPPROTO_TCP, libc::TCP_MAXSEG);
pub(super) const QUEUE: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR_QUEUE);
pub(super) const SEQUENCE: OptionName = (IPPROTO_TCP, libc::TCP_QUEUE_SEQ);
pub(super) const WINDOW: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR_WINDOW);
const PENDING_ERROR: OptionName = (SOL_SOCKET, libc::SO_ERROR);
const TIMESTAMP: OptionName = (IPPROTO_TCP, libc::TCP_TIMESTAMP);
const WINDOW_CLAMP: OptionName = (IPPROTO_TCP, libc::TCP_WINDOW_CLAMP);
const PORT_RANGE: OptionName = (IPPROTO_IP, net::IP_LOCAL_PORT_RANGE as c_int);

pub(super) const NO_QUEUE: c_int = net::TCP_NO_QUEUE as c_int;
pub(super) const RECEIVE_QUEUE: c_int = net::TCP_RECV_QUEUE as c_int;
pub(super) const SEND_QUEUE: c_int = net::TCP_SEND_QUEUE as c_int;
pub(super) const RECEIVE_BUFFER_LOCK: c_int = net::SOCK_RCVBUF_LOCK as c_int;

/// What a rebuild needs beside the connection's state, and what parking disturbs.
#[derive(Clone, Copy)]
pub struct Blueprint {
    scales: [u8; 2],
    has_sack: bool,
    has_timestamps: bool,
    /// The peer's MSS option. Only repair mode shows it.
    pub mss_clamp: u32,
    window_clamp: c_int,
    usual: [(OptionName, c_int); 2],
    /// Its port may be one that `connect` picked.
    has_connected: bool,
}

impl Blueprint {
    pub fn of(kernel: KernelSocket, info: &TcpInfo, has_connected: bool) -> Self {
        let value = |name| kernel.option(name).unwrap_or(0);
        Self {
            scales: info.window_scales(),
            has_sack: info.has_sack(),
            has_timestamps: info.has_timestamps(),
            mss_clamp: 0,
            window_clamp: value(WINDOW_CLAMP),
            usual: [KEEPALIVE, REUSE_ADDRESS].map(|name| (name, value(name))),
            has_connected,
        }
    }

    pub fn keeps_alive(&self) -> bool {
        self.usual[0].1 != 0
    }

    /// Lets `call` read or set SO_KEEPALIVE on the parked socket, where that has to stay off.
    pub fn with_keepalive<T>(&mut self, kernel: KernelSocket, call: impl FnOnce() -> T) -> T {
        let _ = kernel.set_option(KEEPALIVE, self.usual[0].1);
        let outcome = call();
        self.usual[0].1 = kernel.option(KEEPALIVE).unwrap_or(0);
        let _ = kernel.set_option(KEEPALIVE, 0);
        outcome
    }

    /// The kernel clears the lowest bit, and the clock must not go back.
    pub fn read_clock(&self, kernel: KernelSocket) -> Result<Option<u32>> {
        let read = || kernel.option(TIMESTAMP).map(|clock: u32| clock | 1);
        self.has_timestamps.then(read).transpose()
    }

    /// Makes the connection anew, with all of `state` but its unsent bytes. It stays parked.
    pub async fn rebuild(
        &self,
        guarded: &GuardedSocket,
        kernel: KernelSocket,
        state: &Snapshot,
    ) -> Result<()> {
        let local = guarded.connection.local;
        self.start_over(kernel, state)?;
        if !self.has_connected || !connect_from_picked_port(guarded, kernel) {
            if self.has_connected {
                self.start_over(kernel, state)?;
            }
            guarded.rebind(kernel).await?;
            guarded.reconnect(kernel).await?;
        }
        if kernel.local_address() != Some(local) {
            return Err(Errno::ADDRNOTAVAIL);
        }
        self.furnish(kernel, state)
    }

    /// The same for a socket that only has to look connected. Its own port may take a privilege.
    pub fn rebuild_on_any_port(
        &self,
        connection: Connection,
        kernel: KernelSocket,
        state: &Snapshot,
    ) -> Result<()> {
        self.start_over(kernel, state)?;
        let _ = connection.rebind(kernel);
        kernel.connect(connection.peer)?;
        self.furnish(kernel, state)
    }

    fn furnish(&self, kernel: KernelSocket, state: &Snapshot) -> Result<()> {
        // Otherwise it would limit the next connection of this socket too.
        kernel.set_option(LARGEST_SEGMENT, 0)?;
        self.set_negotiated_options(kernel, state.timestamp)?;
        if take_back::write(kernel, state.outgoing[..state.sent].into())? < state.sent {
            return Err(Errno::NOBUFS);
        }
        refill_receive_queue(kernel, state)?;
        kernel.set_option(QUEUE, NO_QUEUE)?;
        let _ = kernel.set_option(WINDOW_CLAMP, self.window_clamp);
        let window = Window {
            // Any segment that is not old may update the window.
            snd_wl1: state.receive_next.wrapping_sub(1),
            max_window: state.window.max_window.max(state.window.snd_wnd),
            ..state.window
        };
        kernel.set_option(WINDOW, window)
    }

    /// In repair mode, neither this nor the connect sends anything.
    fn start_over(&self, kernel: KernelSocket, state: &Snapshot) -> Result<()> {
        kernel.disconnect()?;
        kernel.option::<c_int>(PENDING_ERROR)?;
        kernel.set_option(QUEUE, RECEIVE_QUEUE)?;
        kernel.set_option(
            SEQUENCE,
            state.receive_next.wrapping_sub(state.unread.len() as u32),
        )?;
        kernel.set_option(QUEUE, SEND_QUEUE)?;
        kernel.set_option(SEQUENCE, state.send_unacknowledged)?;
        let _ = kernel.set_option(LARGEST_SEGMENT, self.mss_clamp);
        Ok(())
    }

    fn set_negotiated_options(&self, kernel: KernelSocket, timestamp: Option<u32>) -> Result<()> {
        const OPTIONS: OptionName = (IPPROTO_TCP, libc::TCP_REPAIR_OPTIONS);
        let [mss, window_scale, sack_permitted, timestamps] = [2u32, 3, 4, 8];
        let scales = u32::from(self.scales[0]) | u32::from(self.scales[1]) << 16;
        kernel.set_option(OPTIONS, [mss, self.mss_clamp, window_scale, scales])?;
        if self.has_sack {
            kernel.set_option(OPTIONS, [sack_permitted, 0])?;
        }
        if let Some(clock) = timestamp {
            kernel.set_option(OPTIONS, [timestamps, 0])?;
            // An odd value would select a clock of microseconds.
            kernel.set_option(TIMESTAMP, clock.wrapping_add(1) & !1)?;
        }
        Ok(())
    }

    pub async fn leave_repair(
        &self,
        guarded: &GuardedSocket,
        kernel: KernelSocket,
        how: Repair,
    ) -> Result<()> {
        let left = guarded.set_repair(kernel, how).await;
        for (name, value) in self.usual {
            let _ = kernel.set_option(name, value);
        }
        left
    }
}

/// A port that is bound by number can no longer be shared between destinations. So `connect` is left
/// to pick it again, from a range of one, as Linux 6.3 and later allow. Says whether it has.
fn connect_from_picked_port(guarded: &GuardedSocket, kernel: KernelSocket) -> bool {
    let (connection, Ok(usual)) = (guarded.connection, kernel.option::<u32>(PORT_RANGE)) else {
        return false;
    };
    let port = u32::from(connection.local.port());
    let connected = (kernel.set_option(PORT_RANGE, port << 16 | port))
        .and_then(|()| kernel.connect(connection.peer));
    let _ = kernel.set_option(PORT_RANGE, usual);
    connected.is_ok() && kernel.local_address() == Some(connection.local)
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
