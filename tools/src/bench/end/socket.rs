//! A connected socket of any kind, and ways to wait for it other than a blocking call.
//!
//! Every call here goes through libc, as an ordinary program's do: rustix would bypass the hooks.
//! Sends need no waiting, since a round trip has one small message in flight.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::Idle;

pub struct Socket(pub OwnedFd);

impl Socket {
    fn make_non_blocking(&self) -> io::Result<()> {
        // SAFETY: the call takes no pointer.
        checked(unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) } as _)
            .map(drop)
    }
}

impl Read for Socket {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = buffer.as_mut_ptr().cast();
        // SAFETY: the range is `buffer`.
        checked(unsafe { libc::recv(self.0.as_raw_fd(), start, buffer.len(), 0) })
    }
}

impl Write for Socket {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let start = bytes.as_ptr().cast();
        // SAFETY: the range is `bytes`.
        checked(unsafe { libc::send(self.0.as_raw_fd(), start, bytes.len(), libc::MSG_NOSIGNAL) })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A level-triggered epoll set of sockets to read.
pub struct Epoll {
    fd: OwnedFd,
    events: [libc::epoll_event; 128],
}

impl Epoll {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = checked(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) } as _)?;
        Ok(Self {
            // SAFETY: nothing else owns the new descriptor.
            fd: unsafe { OwnedFd::from_raw_fd(fd as _) },
            events: [libc::epoll_event { events: 0, u64: 0 }; _],
        })
    }

    pub fn add(&self, socket: &Socket, token: usize) -> io::Result<()> {
        socket.make_non_blocking()?;
        let mut interest = libc::epoll_event {
            events: libc::EPOLLIN as u32,
            u64: token as u64,
        };
        let (set, member) = (self.fd.as_raw_fd(), socket.0.as_raw_fd());
        // SAFETY: `interest` outlives the call.
        checked(unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, member, &mut interest) } as _)
            .map(drop)
    }

    /// Gives the tokens of readable sockets.
    #[inline]
    pub fn wait(&mut self, timeout_ms: i32) -> io::Result<impl Iterator<Item = usize>> {
        let (set, room) = (self.fd.as_raw_fd(), self.events.len() as _);
        // SAFETY: there is room for as many events as are asked for.
        let ready = unsafe { libc::epoll_wait(set, self.events.as_mut_ptr(), room, timeout_ms) };
        let events = &self.events[..checked(ready as _)?];
        Ok(events.iter().map(|event| event.u64 as usize))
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
            None => socket.make_non_blocking()?,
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
        let timeout_ms = if self.spin.is_some() { 0 } else { -1 };
        loop {
            let may_be_readable = match &mut self.epoll {
                Some(epoll) => epoll.wait(timeout_ms)?.next().is_some(),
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

#[inline]
fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
