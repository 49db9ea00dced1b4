//! The numbers under which the program has one socket or epoll set.

use std::ops::Deref;
use std::os::fd::RawFd;

use smallvec::{SmallVec, smallvec};

use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::PrivateFd;

#[derive(Default)]
pub struct Descriptors {
    numbers: SmallVec<[RawFd; 4]>,
    /// Threads that wait in a call of ours. As on Linux, the file stays open for them.
    pub waiters: u32,
    kept_open: Option<PrivateFd>,
}

impl Descriptors {
    pub fn new(fd: RawFd) -> Self {
        Self {
            numbers: smallvec![fd],
            ..Self::default()
        }
    }

    /// A number to reach the file by, or -1 if it was closed behind our back.
    #[inline]
    pub fn any(&self) -> RawFd {
        let kept_open = || self.kept_open.as_ref().map_or(-1, PrivateFd::number);
        self.numbers.first().copied().unwrap_or_else(kept_open)
    }

    pub fn add(&mut self, fd: RawFd) {
        self.numbers.push(fd);
    }

    pub fn remove(&mut self, fd: RawFd) {
        self.numbers.retain(|known| *known != fd);
    }

    /// Called before the last is closed. Says whether the file will stay open.
    pub fn keep_open(&mut self) -> bool {
        self.kept_open = KernelSocket(self.any())
            .duplicate_privately()
            .map(PrivateFd::pinned)
            .ok();
        self.kept_open.is_some()
    }

    pub fn take_kept_open(&mut self) -> Option<PrivateFd> {
        self.kept_open.take()
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.numbers.is_empty() && self.waiters == 0
    }

    /// In a forked child, which has none of the waiters and has closed our own descriptors.
    pub fn inherited(&self) -> Self {
        Self {
            numbers: self.numbers.clone(),
            ..Self::default()
        }
    }
}

impl Deref for Descriptors {
    type Target = [RawFd];

    #[inline]
    fn deref(&self) -> &[RawFd] {
        &self.numbers
    }
}
