//! An eventfd in the kernel's set, which makes that readable on behalf of the members. Linux then
//! does the rest for whoever nests or polls the set: level, edge, one-shot and depth.

use std::os::fd::{AsRawFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::sys::Result;
use crate::sys::poll::{EpollEvent, epoll_control};
use crate::sys::private_fd::PrivateFd;

#[derive(Default)]
pub(super) enum ReadyFlag {
    /// The set has never been nested or polled.
    #[default]
    Unwanted,
    /// No member has been ready yet, or none is left.
    Closed,
    Low(PrivateFd),
    High(PrivateFd),
}

impl ReadyFlag {
    #[inline]
    pub fn is_wanted(&self) -> bool {
        !matches!(self, Self::Unwanted)
    }

    pub fn is_high(&self) -> bool {
        matches!(self, Self::High(_))
    }

    /// Each call is an edge. The first registers it in `set` with `event`.
    pub fn raise(&mut self, set: RawFd, event: EpollEvent) -> Result<()> {
        let fd = match std::mem::replace(self, Self::Closed) {
            Self::Low(fd) | Self::High(fd) if fd.is_open() => fd,
            _ => {
                let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
                let fd = PrivateFd::open(|| eventfd(0, flags))?;
                fd.with(|fd| epoll_control(set, libc::EPOLL_CTL_ADD, fd.as_raw_fd(), event))?;
                fd
            }
        };
        fd.with(|fd| rustix::io::write(fd, &1_u64.to_ne_bytes()))?;
        *self = Self::High(fd);
        Ok(())
    }

    pub fn lower(&mut self) {
        *self = match std::mem::take(self) {
            Self::High(fd) => {
                let _ = fd.with(|fd| rustix::io::read(fd, &mut [0; 8]));
                Self::Low(fd)
            }
            other => other,
        };
    }

    pub fn close(&mut self) {
        // A child that has yet to exec would keep it in the set.
        self.lower();
        if self.is_wanted() {
            *self = Self::Closed;
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::epoll::{CreateFlags, create};

    use super::*;
    use crate::sys::poll::{READABLE, epoll_take, is_readable};

    #[test]
    fn the_set_is_readable_while_it_is_high_and_each_raise_is_an_edge() {
        let sets = [(); 2].map(|()| create(CreateFlags::CLOEXEC).unwrap());
        let [inner, outer] = sets.each_ref().map(AsRawFd::as_raw_fd);
        let event = |events| EpollEvent { events, u64: 0 };
        let edge = event(READABLE | libc::EPOLLET as u32);
        epoll_control(outer, libc::EPOLL_CTL_ADD, inner, edge).unwrap();
        let edges = || epoll_take(outer, &mut [edge]).unwrap();
        let mut flag = ReadyFlag::Closed;
        for end in [ReadyFlag::lower, ReadyFlag::close, ReadyFlag::lower] {
            for _ in 0..2 {
                flag.raise(inner, event(READABLE)).unwrap();
                assert_eq!((edges(), edges(), is_readable(inner)), (1, 0, true));
            }
            end(&mut flag);
            assert!(flag.is_wanted() && !flag.is_high() && !is_readable(inner));
        }
        let mut unwanted = ReadyFlag::Unwanted;
        unwanted.close();
        assert!(!unwanted.is_wanted());
    }
}
