//! The bpf system call. The attributes of each command are the front of `union bpf_attr`.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use zerocopy::{Immutable, IntoBytes};

use super::assembler::Instruction;
use crate::sys::Result;
use crate::sys::raw::{input, syscall};

enum Command {
    CreateMap = 0,
    UpdateElement = 2,
    DeleteElement = 3,
    LoadProgram = 5,
    CreateLink = 28,
}

/// # Safety
/// The pointers in `attributes` must be valid for `command`.
unsafe fn bpf<T: IntoBytes + Immutable>(command: Command, attributes: &T) -> Result<usize> {
    let arguments = [command as usize, input(attributes), size_of::<T>()];
    // SAFETY: these commands only read `attributes`, and the caller vouches for its pointers.
    unsafe { syscall(libc::SYS_bpf, arguments) }
}

/// # Safety
/// As for [`bpf`], and `command` must return a descriptor.
unsafe fn create<T: IntoBytes + Immutable>(command: Command, attributes: &T) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for the call, and nothing else owns the new descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd as RawFd)) }
}

fn create_map(kind: u32, key_size: usize, capacity: usize, flags: u32) -> Result<OwnedFd> {
    let value_size = size_of::<u32>() as u32;
    let attributes = [kind, key_size as u32, value_size, capacity as u32, flags];
    // SAFETY: there are no pointers.
    unsafe { create(Command::CreateMap, &attributes) }
}

/// A hash map from `K` to `u32`, which takes memory as it fills.
pub fn create_hash_map<K>(capacity: usize) -> Result<OwnedFd> {
    const HASH: u32 = 1;
    const NO_PREALLOCATION: u32 = 1;
    create_map(HASH, size_of::<K>(), capacity, NO_PREALLOCATION)
}

/// A map from a queue's number, a `u32`, to its AF_XDP socket.
pub fn create_socket_map(queues: usize) -> Result<OwnedFd> {
    const XSKMAP: u32 = 17;
    create_map(XSKMAP, size_of::<u32>(), queues, 0)
}

/// Fails if the key is there already.
///
/// # Safety
/// `map` must have been created here, with keys of type `K`.
pub unsafe fn insert<K: IntoBytes>(map: BorrowedFd<'_>, key: &K, value: u32) -> Result<()> {
    const ONLY_IF_ABSENT: usize = 1;
    let map = map.as_raw_fd() as usize;
    let attributes = [map, input(key), input(&value), ONLY_IF_ABSENT];
    // SAFETY: the key and the value are as long as the map's.
    unsafe { bpf(Command::UpdateElement, &attributes) }.map(drop)
}

/// # Safety
/// As for [`insert`].
pub unsafe fn delete<K: IntoBytes>(map: BorrowedFd<'_>, key: &K) -> Result<()> {
    let attributes = [map.as_raw_fd() as usize, input(key), 0, 0];
    // SAFETY: the key is as long as the map's.
    unsafe { bpf(Command::DeleteElement, &attributes) }.map(drop)
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ProgramAttributes {
    kind: u32,
    instruction_count: u32,
    instructions: usize,
    license: usize,
    log: [u32; 4],
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    offload_interface: u32,
    attach_type: u32,
}

const ATTACH_TO_XDP: u32 = 37;

/// With `takes_jumbo_frames`, drivers may show the program only the first part of a long frame.
pub fn load_program(instructions: &[Instruction], takes_jumbo_frames: bool) -> Result<OwnedFd> {
    const XDP: u32 = 6;
    const HAS_FRAGS: u32 = 1 << 5;
    let attributes = ProgramAttributes {
        kind: XDP,
        instruction_count: instructions.len() as u32,
        instructions: input(instructions),
        license: input(c"MIT OR Apache-2.0"),
        log: [0; _],
        kernel_version: 0,
        flags: if takes_jumbo_frames { HAS_FRAGS } else { 0 },
        name: *b"sockaccel\0\0\0\0\0\0\0",
        offload_interface: 0,
        attach_type: ATTACH_TO_XDP,
    };
    // SAFETY: the instructions and the license outlive the call.
    unsafe { create(Command::LoadProgram, &attributes) }
}

/// Where the program runs: in the driver, or after the kernel has made its own packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Generic = 1 << 1,
    Native = 1 << 2,
}

/// The program stays until the returned link is closed. A link never replaces another program.
pub fn attach(program: BorrowedFd<'_>, interface: u32, hook: Hook) -> Result<OwnedFd> {
    let program = program.as_raw_fd() as u32;
    let attributes = [program, interface, ATTACH_TO_XDP, hook as u32];
    // SAFETY: there are no pointers.
    unsafe { create(Command::CreateLink, &attributes) }
}
