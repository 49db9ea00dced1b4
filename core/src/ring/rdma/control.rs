//! The control connection: plain TCP between the two processes, beside the program's own.
//!
//! It carries what has to get through when the queue pair has failed or the device is gone, and
//! the kernel delivers it to a stopped process. No call blocks.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

use super::ledger::ControlLedger;
use super::message::{LONGEST_HEADER, LONGEST_RESCUE};
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::{Passed, PrivateFd, Registry};
use crate::sys::{Errno, Result, address};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const LENGTH: usize = size_of::<u32>();
const READ_BYTES: usize = 16 << 10;

pub struct Control {
    socket: PrivateFd,
    /// While `socket` listens: the only address that may connect.
    awaited: Option<IpAddr>,
    /// The start of the next message.
    partial: Vec<u8>,
    ledger: Option<ControlLedger>,
}

impl Control {
    fn bind(mut local: SocketAddr) -> Result<Self> {
        let family = address::family(local.ip());
        local.set_port(0);
        let socket =
            PrivateFd::open(|| rustix::net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        socket.with(|fd| {
            // An accepted socket inherits both.
            sockopt::set_tcp_nodelay(fd, true)?;
            sockopt::set_socket_keepalive(fd, true)?;
            rustix::net::bind(fd, &local)
        })?;
        Ok(Self {
            socket,
            awaited: None,
            partial: Vec::new(),
            ledger: None,
        })
    }

    /// Also gives the port.
    pub fn listen(local: SocketAddr, partner: IpAddr) -> Result<(Self, u16)> {
        let mut control = Self::bind(local)?;
        control.awaited = Some(partner);
        let bound = control.socket.with(|fd| {
            rustix::net::listen(fd, 1)?;
            SocketAddr::try_from(rustix::net::getsockname(fd)?)
        })?;
        Ok((control, bound.port()))
    }

    pub fn connect(local: SocketAddr, partner: SocketAddr) -> Result<Self> {
        let control = Self::bind(local)?;
        match control.socket.with(|fd| rustix::net::connect(fd, &partner)) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(control),
            Err(error) => Err(error),
        }
    }

    pub fn fd(&self) -> RawFd {
        self.socket.number()
    }

    pub fn passed(&self) -> Passed {
        Passed::from(&self.socket)
    }

    /// Starts a ledger for a guardian, and gives its file. Fails with EAGAIN until connected.
    pub fn open_ledger(&mut self, unwritten: usize) -> Result<PrivateFd> {
        let written = self.socket.with_socket(|socket| {
            socket.peer_address().ok_or(Errno::AGAIN)?;
            socket.total_written()
        })?;
        let (ledger, file) = ControlLedger::create(written, unwritten)?;
        self.ledger = Some(ledger);
        Ok(file)
    }

    /// The guardian's copy would keep the connection open for a while.
    pub fn hang_up(self) {
        let _ = (self.socket).with(|fd| rustix::net::shutdown(fd, Shutdown::Write));
    }

    fn accept(&mut self) -> Result<()> {
        let mut registry = Registry::lock();
        let (accepted, from) = rustix::net::acceptfrom_with(registry.borrow(&self.socket)?, FLAGS)?;
        let accepted = registry.adopt(accepted);
        drop(registry);
        let from = from.and_then(|from| SocketAddr::try_from(from).ok());
        if from.map(|from| from.ip()) != self.awaited {
            return Err(Errno::AGAIN);
        }
        (self.socket, self.awaited) = (accepted?, None);
        Ok(())
    }

    /// Reads once. Fails with EAGAIN if nothing has come, and otherwise if nothing will.
    pub fn read(&mut self) -> Result<()> {
        if self.awaited.is_some() {
            self.accept()?;
        }
        self.partial.reserve(READ_BYTES);
        let space = rustix::buffer::spare_capacity(&mut self.partial);
        let (len, _) =
            (self.socket).with(|fd| rustix::net::recv(fd, space, RecvFlags::DONTWAIT))?;
        (len > 0).then_some(()).ok_or(Errno::PIPE)
    }

    /// Passes on each whole message that has been read.
    pub fn deliver(&mut self, each: impl FnMut(&[u8])) -> Result<()> {
        let used = split_messages(&self.partial, each)?;
        self.partial.drain(..used);
        Ok(())
    }

    /// Whether the partner's kernel has all that was written.
    pub fn is_flushed(&self) -> bool {
        let outgoing = self.socket.with_socket(KernelSocket::outgoing);
        !matches!(outgoing, Ok(1..))
    }

    /// What is refused stays. A broken connection shows in [`Self::read`], after its last messages.
    pub fn write(&mut self, outbox: &mut VecDeque<u8>) {
        while self.awaited.is_none()
            && !outbox.is_empty()
            && let Ok(sent) = self.send(outbox.make_contiguous())
        {
            outbox.drain(..sent);
        }
    }

    fn send(&mut self, bytes: &[u8]) -> Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        if let Some(ledger) = &self.ledger {
            ledger.intend(bytes.len());
        }
        let sent = (self.socket).with(|fd| rustix::net::send(fd, bytes, flags))?;
        if let Some(ledger) = &mut self.ledger {
            ledger.count(sent);
        }
        Ok(sent)
    }
}

/// Gives how many bytes the whole messages took.
pub fn split_messages(bytes: &[u8], mut each: impl FnMut(&[u8])) -> Result<usize> {
    let mut used = 0;
    while let Some((len, rest)) = bytes[used..].split_first_chunk::<LENGTH>() {
        let len = u32::from_le_bytes(*len) as usize;
        if len > LONGEST_HEADER + LONGEST_RESCUE {
            return Err(Errno::PROTO);
        }
        let Some(message) = rest.get(..len) else {
            break;
        };
        each(message);
        used += LENGTH + len;
    }
    Ok(used)
}
