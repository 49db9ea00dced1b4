//! Ways to wait for a socket other than a blocking call.
//!
//! Every call here goes through libc, as an ordinary program's do: rustix would bypass the hooks.
//! Sends need no waiting, since a round trip has one small message in flight.

use std::io::{self, ErrorKind, Read, Write};

use nix::sys::epoll::{self, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use super::Idle;

/// A level-triggered epoll set of sockets to read.
pub struct Epoll {
    set: epoll::Epoll,
    events: [EpollEvent; 128],
}

impl Epoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            set: epoll::Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            events: [EpollEvent::empty(); _],
        })
    }

    pub fn add(&self, socket: &Socket, token: usize) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let interest = EpollEvent::new(EpollFlags::EPOLLIN, token as u64);
        Ok(self.set.add(socket, interest)?)
    }

    /// Gives the tokens of readable sockets.
    #[inline]
    pub fn wait(&mut self, blocks: bool) -> io::Result<impl Iterator<Item = usize>> {
        let timeout: EpollTimeout = (!blocks).then_some(0u8).into();
        let ready = self.set.wait(&mut self.events, timeout)?;
        Ok(self.events[..ready].iter().map(|it| it.data() as usize))
    }
}

/// Retries a non-blocking receive. With a set, it calls `epoll_wait` first, as an event loop does.
pub struct Polled {
    socket: Socket,
    epoll: Option<Epoll>,
    /// Without this, `epoll_wait` blocks.
    spin: Option<Idle>,
}

impl Polled {
    pub fn new(socket: Socket, epoll: Option<Epoll>, spin: Option<Idle>) -> io::Result<Self> {
        match &epoll {
            Some(epoll) => epoll.add(&socket, 0)?,
            None => socket.set_nonblocking(true)?,
        }
        Ok(Self {
            socket,
            epoll,
            spin,
        })
    }
}

impl Read for Polled {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let may_be_readable = match &mut self.epoll {
                Some(epoll) => epoll.wait(self.spin.is_none())?.next().is_some(),
                None => true,
            };
            if may_be_readable {
                match self.socket.read(buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    result => return result,
                }
            }
            if let Some(idle) = self.spin {
                idle.pause();
            }
        }
    }
}

impl Write for Polled {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
