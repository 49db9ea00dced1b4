//! A count that a program raises, and that its process reads with no system call.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Acquire;

use rustix::mm::ProtFlags;

use super::assembler::Register::{R0, R1, Stack};
use super::assembler::{Assembler, Label, Test, Width};
use super::socket_filter::DROP;
use super::{ProgramKind, create_shared_array, load};
use crate::sys::Result;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::private_fd::{PrivateFd, Registry};

pub struct Counter(Mapping);

impl Counter {
    /// Also gives its map, for the programs that [`raise`] it.
    pub(super) fn new() -> Result<(Self, PrivateFd)> {
        let map = create_shared_array(size_of::<u64>(), 1)?;
        let page = map.with(|fd| Mapping::of_map(fd, 0, PAGE, ProtFlags::READ))?;
        Ok((Self(page), map))
    }

    /// Counts and drops all further input of `socket`, within the call that sends it.
    pub fn of_input(socket: &PrivateFd) -> Result<Self> {
        Self::of_matching_input(socket, |_, _| {})
    }

    /// The same, but what `select` sends to its label is not counted.
    pub(super) fn of_matching_input(
        socket: &PrivateFd,
        select: impl FnOnce(&mut Assembler, &mut Label),
    ) -> Result<Self> {
        let (counter, map) = Self::new()?;
        let program = {
            let (mut registry, mut code) = (Registry::lock(), Assembler::default());
            let mut other = Label::default();
            select(&mut code, &mut other);
            raise(&mut code, registry.borrow(&map)?);
            code.place(other);
            code.exit(DROP);
            registry.adopt(load(ProgramKind::SocketFilter, &code.finish())?)?
        };
        let registry = Registry::lock();
        KernelSocket(registry.borrow(socket)?.as_raw_fd())
            .attach_filter(registry.borrow(&program)?)?;
        Ok(counter)
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.words()[0].load(Acquire)
    }
}

/// It overwrites the first word of the stack.
pub(super) fn raise(code: &mut Assembler, map: BorrowedFd<'_>) {
    let mut done = Label::default();
    code.store_constant(Width::U64, (Stack, -8), 0);
    code.look_up(map, (Stack, -8));
    code.jump_if(R0, Test::Equal, 0, &mut done);
    code.set(R1, 1);
    code.add_atomically((R0, 0), R1);
    code.place(done);
}
