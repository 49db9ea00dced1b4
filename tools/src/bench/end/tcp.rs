//! Ways to wait for a TCP socket other than a blocking call.
//!
//! Every call here goes through libc, as an ordinary program's do: rustix would bypass the hooks.
//! Sends need no waiting, since a round trip has one small message in flight.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::Idle;

/// Retries a non-blocking receive.
pub struct Spinning {
    stream: TcpStream,
    idle: Idle,
}

impl Spinning {
    pub fn new(stream: TcpStream, idle: Idle) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, idle })
    }
}

impl Read for Spinning {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.stream.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.idle.pause(),
                result => return result,
            }
        }
    }
}

impl Write for Spinning {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Calls level-triggered `epoll_wait` before each receive, as an event loop does.
pub struct Epolled {
    stream: TcpStream,
    epoll: OwnedFd,
    /// With this, waits have a zero timeout and are retried.
    spin: Option<Idle>,
}

impl Epolled {
    pub fn new(stream: TcpStream, spin: Option<Idle>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        // SAFETY: the call takes no pointer, and nothing else owns the new descriptor.
        let epoll =
            unsafe { OwnedFd::from_raw_fd(checked(libc::epoll_create1(libc::EPOLL_CLOEXEC))?) };
        let mut interest = libc::epoll_event {
            events: libc::EPOLLIN as u32,
            u64: 0,
        };
        // SAFETY: both descriptors are open, and `interest` outlives the call.
        checked(unsafe {
            libc::epoll_ctl(
                epoll.as_raw_fd(),
                libc::EPOLL_CTL_ADD,
                stream.as_raw_fd(),
                &mut interest,
            )
        })?;
        Ok(Self {
            stream,
            epoll,
            spin,
        })
    }

    fn wait(&self) -> io::Result<bool> {
        let timeout = if self.spin.is_some() { 0 } else { -1 };
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        // SAFETY: there is room for the one event that is asked for.
        let ready = unsafe { libc::epoll_wait(self.epoll.as_raw_fd(), &mut event, 1, timeout) };
        Ok(checked(ready)? > 0)
    }
}

impl Read for Epolled {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.wait()? {
                match self.stream.read(buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    result => return result,
                }
            } else if let Some(idle) = self.spin {
                idle.pause();
            }
        }
    }
}

impl Write for Epolled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
