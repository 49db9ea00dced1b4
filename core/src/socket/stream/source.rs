//! Where the bytes of a send come from.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::RawFd;

use crate::sys::buffers::Buffers;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::span::SpanMut;
use crate::sys::{Errno, Result, file};

/// Both ways to take bytes move it on, and return 0 if it has run dry. They fail with EINPROGRESS
/// where they would have to sleep, and [`Self::fetch`] then has to.
pub trait Source {
    /// As for a transfer.
    const TIMES_EACH_STEP: bool = false;

    fn remaining(&self) -> usize;

    /// `target` is no longer than what remains.
    fn fill(&mut self, target: &mut SpanMut<'_>) -> Result<usize>;

    /// Does not block.
    fn send_to_kernel(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize>;

    /// Called with the socket unlocked.
    fn fetch(&mut self) {}

    #[inline]
    fn before_wait(&mut self) {}

    /// Whether another thread has closed or replaced it since.
    #[inline]
    fn is_gone(&self) -> bool {
        false
    }
}

impl Source for Buffers<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        Buffers::remaining(self)
    }

    #[inline]
    fn fill(&mut self, target: &mut SpanMut<'_>) -> Result<usize> {
        (self.copy_to(target).then(|| target.as_span().len())).ok_or(Errno::FAULT)
    }

    fn send_to_kernel(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize> {
        self.send_to(socket, flags)
    }
}

/// The file of a sendfile.
pub struct FileSource<'a> {
    file: RawFd,
    /// Without it, the file's own position is used.
    offset: Option<&'a Cell<i64>>,
    remaining: usize,
    /// The next bytes, once they have been read from the disk. None are left at the file's end.
    fetched: Option<Result<Vec<u8>>>,
    /// Its device and inode, once the call has waited. A duplicate would keep the file, but closing
    /// that would drop the program's locks on it.
    identity: Option<Result<(u64, u64)>>,
}

impl<'a> FileSource<'a> {
    const LARGEST_FETCH: usize = 64 << 10;

    pub fn new(file: RawFd, offset: Option<&'a Cell<i64>>, remaining: usize) -> Self {
        Self {
            file,
            offset,
            remaining,
            fetched: None,
            identity: None,
        }
    }

    fn identify(&self) -> Result<(u64, u64)> {
        (KernelSocket(self.file).status()).map(|status| (status.st_dev, status.st_ino))
    }

    fn position(&self) -> Result<i64> {
        (self.offset).map_or_else(|| file::position(self.file), |offset| Ok(offset.get()))
    }

    /// Lets `take` have the fetched bytes, or else read from an offset, and moves on by its count.
    fn consume(&mut self, take: impl FnOnce(Option<&[u8]>, i64) -> Result<usize>) -> Result<usize> {
        let start = self.position()?;
        let fetched = self
            .fetched
            .as_ref()
            .map(|it| it.as_deref().map_err(|&error| error));
        let len = take(fetched.transpose()?, start)?;
        match self.offset {
            Some(offset) => offset.set(start + len as i64),
            None => file::seek(self.file, start + len as i64)?,
        }
        if let Some(Ok(fetched)) = &mut self.fetched
            && fetched.drain(..len).count() > 0
            && fetched.is_empty()
        {
            self.fetched = None;
        }
        self.remaining -= len;
        Ok(len)
    }
}

impl Source for FileSource<'_> {
    const TIMES_EACH_STEP: bool = true;

    fn remaining(&self) -> usize {
        self.remaining
    }

    fn fill(&mut self, target: &mut SpanMut<'_>) -> Result<usize> {
        let file = self.file;
        self.consume(|fetched, offset| match fetched {
            Some(bytes) => target.fill_from(bytes.into()).ok_or(Errno::FAULT),
            None => file::read_cached(file, target, offset),
        })
    }

    /// The kernel's sendfile cannot be told not to block.
    fn send_to_kernel(&mut self, socket: KernelSocket, _: c_int) -> Result<usize> {
        self.consume(|fetched, _| socket.send(fetched.ok_or(Errno::INPROGRESS)?))
    }

    fn before_wait(&mut self) {
        self.identity = self.identity.or_else(|| Some(self.identify()));
    }

    fn is_gone(&self) -> bool {
        self.identity.is_some_and(|known| known != self.identify())
    }

    fn fetch(&mut self) {
        let mut bytes = vec![0; self.remaining.min(Self::LARGEST_FETCH)];
        let read = |offset| file::read_at(self.file, &mut bytes.as_mut_slice().into(), offset);
        self.fetched = Some(self.position().and_then(read).map(|len| {
            bytes.truncate(len);
            bytes
        }));
    }
}
