//! Where the bytes of a send come from.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::RawFd;

use crate::sys::buffers::Buffers;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::span::SpanMut;
use crate::sys::{Result, file};

/// Both ways to take bytes move it on, and return 0 if it has run dry.
pub trait Source {
    fn remaining(&self) -> usize;

    /// `target` is no longer than what remains.
    fn fill(&mut self, target: &mut SpanMut<'_>) -> Result<usize>;

    /// Does not block.
    fn send_to_kernel(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize>;
}

impl Source for Buffers<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        Buffers::remaining(self)
    }

    #[inline]
    fn fill(&mut self, target: &mut SpanMut<'_>) -> Result<usize> {
        self.copy_to(target);
        Ok(target.as_span().len())
    }

    fn send_to_kernel(&mut self, socket: KernelSocket, flags: c_int) -> Result<usize> {
        self.send_to(socket, flags)
    }
}

/// The file of a sendfile.
pub struct FileSource<'a> {
    pub file: RawFd,
    /// Without it, the file's own position is used.
    pub offset: Option<&'a Cell<i64>>,
    pub remaining: usize,
}

impl FileSource<'_> {
    /// Lets `use_bytes` read from the current offset, and moves on by what it returns.
    fn consume(&mut self, use_bytes: impl FnOnce(RawFd, i64) -> Result<usize>) -> Result<usize> {
        let start = match &self.offset {
            Some(offset) => offset.get(),
            None => file::position(self.file)?,
        };
        let len = use_bytes(self.file, start)?;
        match self.offset {
            Some(offset) => offset.set(start + len as i64),
            None => file::seek(self.file, start + len as i64)?,
        }
        self.remaining -= len;
        Ok(len)
    }
}

impl Source for FileSource<'_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn fill(&mut self, target: &mut SpanMut<'_>) -> Result<usize> {
        self.consume(|file, offset| file::read_at(file, target, offset))
    }

    /// The kernel's sendfile cannot be told not to block.
    fn send_to_kernel(&mut self, socket: KernelSocket, _: c_int) -> Result<usize> {
        let mut space = vec![0; self.remaining.min(64 << 10)];
        self.consume(|file, offset| {
            let len = file::read_at(file, &mut space.as_mut_slice().into(), offset)?;
            socket.send(&space[..len])
        })
    }
}
