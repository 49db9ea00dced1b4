//! Our BPF programs, and the bpf system call. The attributes of each command are the front of
//! `union bpf_attr`.

mod assembler;
pub mod assigner;
pub mod clock_offset;
pub mod counter;
pub mod debts;
pub mod diverter;
pub mod fingerprint;
mod headers;
pub mod layout;
mod record_writer;
pub mod ring_buffer;
pub mod sequence_reader;
pub mod socket_filter;
pub mod xdp_program;

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::assembler::{Assembler, Instruction};
use crate::sys::private_fd::PrivateFd;
use crate::sys::raw::{input, output, syscall};
use crate::sys::{Errno, Result};

#[derive(Clone, Copy)]
enum Command {
    CreateMap = 0,
    LookUpElement = 1,
    UpdateElement = 2,
    DeleteElement = 3,
    NextKey = 4,
    LoadProgram = 5,
    RunOnce = 10,
    Describe = 15,
    CreateLink = 28,
}

/// # Safety
/// The pointers in `attributes` must be valid for `command`.
unsafe fn bpf<T: IntoBytes>(command: Command, mut attributes: T) -> Result<usize> {
    let arguments = [command as usize, output(&mut attributes), size_of::<T>()];
    // SAFETY: the kernel stays within `attributes`, and the caller vouches for its pointers.
    unsafe { syscall(libc::SYS_bpf, arguments) }
}

/// # Safety
/// As for [`bpf`], and `command` must return a descriptor.
unsafe fn create<T: IntoBytes>(command: Command, attributes: T) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for the call, and nothing else owns the new descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd as RawFd)) }
}

#[derive(Clone, Copy)]
enum MapKind {
    Hash = 1,
    Array = 2,
    /// It is emptied when its last descriptor closes.
    Programs = 3,
    Maps = 12,
    IpSockets = 15,
    Sockets = 17,
    RingBuffer = 27,
}

fn create_map(kind: MapKind, sizes: [usize; 3], flags: u32, inner: RawFd) -> Result<OwnedFd> {
    let [key, value, capacity] = sizes.map(|size| size as u32);
    let attributes = [kind as u32, key, value, capacity, flags, inner as u32];
    // SAFETY: there are no pointers.
    unsafe { create(Command::CreateMap, attributes) }
}

pub fn create_ring_buffer(bytes: usize) -> Result<PrivateFd> {
    PrivateFd::open(|| create_map(MapKind::RingBuffer, [0, 0, bytes], 0, 0))
}

/// An array that its process can map.
fn create_shared_array(value_bytes: usize, len: usize) -> Result<PrivateFd> {
    const CAN_BE_MAPPED: u32 = 1 << 10;
    PrivateFd::open(|| create_map(MapKind::Array, [4, value_bytes, len], CAN_BE_MAPPED, 0))
}

/// A hash map, which takes memory as it fills.
pub struct HashMap<K, V>(PrivateFd, PhantomData<(K, V)>);

impl<K, V> HashMap<K, V>
where
    K: IntoBytes + FromBytes + Immutable,
    V: IntoBytes + FromBytes + Immutable,
{
    pub fn new(capacity: usize) -> Result<Self> {
        const NO_PREALLOCATION: u32 = 1;
        let sizes = [size_of::<K>(), size_of::<V>(), capacity];
        let map = PrivateFd::open(|| create_map(MapKind::Hash, sizes, NO_PREALLOCATION, 0))?;
        Ok(Self(map, PhantomData))
    }

    /// One that another process has made.
    pub fn adopt(map: PrivateFd) -> Result<Self> {
        let [kind, _, key, value, ..] = map.with(describe)?.map(|word| word as usize);
        let is_right = [kind, key, value] == [MapKind::Hash as _, size_of::<K>(), size_of::<V>()];
        is_right
            .then_some(Self(map, PhantomData))
            .ok_or(Errno::PROTO)
    }

    pub fn fd(&self) -> &PrivateFd {
        &self.0
    }

    /// # Safety
    /// `key` and `value` must be what `command` takes, for a map of `K` and `V`.
    unsafe fn ask(&self, command: Command, key: usize, value: usize) -> Result<()> {
        // SAFETY: the caller vouches for both.
        let ask = |map: BorrowedFd<'_>| unsafe { bpf(command, [map.as_raw_fd() as _, key, value]) };
        self.0.with(ask).map(drop)
    }

    pub fn insert(&self, key: &K, value: &V) -> Result<()> {
        // SAFETY: it reads a key and a value.
        unsafe { self.ask(Command::UpdateElement, input(key), input(value)) }
    }

    pub fn remove(&self, key: &K) -> Result<()> {
        // SAFETY: it reads a key.
        match unsafe { self.ask(Command::DeleteElement, input(key), 0) } {
            Err(Errno::NOENT) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::new_zeroed();
        // SAFETY: it reads a key, and writes a value.
        unsafe { self.ask(Command::LookUpElement, input(key), output(&mut value)) }.ok()?;
        Some(value)
    }

    /// After a key that has been removed, it starts over.
    pub fn key_after(&self, key: Option<&K>) -> Option<K> {
        let mut next = K::new_zeroed();
        // SAFETY: it reads a key or none, and writes one.
        unsafe { self.ask(Command::NextKey, key.map_or(0, input), output(&mut next)) }.ok()?;
        Some(next)
    }
}

/// An array of ring buffers, sockets or programs, for a program to choose from.
pub struct FileArray(pub PrivateFd);

impl FileArray {
    fn new(kind: MapKind, len: usize) -> Result<Self> {
        PrivateFd::open(|| create_map(kind, [4, 4, len], 0, 0)).map(Self)
    }

    pub fn of_sockets(len: usize) -> Result<Self> {
        Self::new(MapKind::Sockets, len)
    }

    fn of_one_socket() -> Result<Self> {
        Self::new(MapKind::IpSockets, 1)
    }

    pub fn of_programs(len: usize) -> Result<Self> {
        Self::new(MapKind::Programs, len)
    }

    pub fn of_ring_buffers(len: usize) -> Result<Self> {
        let sample = create_ring_buffer(crate::sys::mapping::PAGE)?;
        PrivateFd::open(|| create_map(MapKind::Maps, [4, 4, len], 0, sample.number())).map(Self)
    }

    /// For ring buffers it waits for an RCU grace period, so it holds no descriptor's lock.
    pub fn set(&self, index: u32, file: Option<&PrivateFd>) -> Result<()> {
        self.set_number(index, file.map(PrivateFd::number))
    }

    fn set_number(&self, index: u32, number: Option<RawFd>) -> Result<()> {
        let array = self.0.number() as usize;
        let (command, value) = match &number {
            Some(number) => (Command::UpdateElement, input(number)),
            None => (Command::DeleteElement, 0),
        };
        // SAFETY: the array's keys and values have four bytes.
        unsafe { bpf(command, [array, input(&index), value]) }.map(drop)
    }
}

/// The first words of what the kernel tells of a map, a program or a link. They begin with its type.
fn describe(object: BorrowedFd<'_>) -> Result<[u32; 6]> {
    let mut words = [0u32; 6];
    let object_and_len = object.as_raw_fd() as usize | size_of_val(&words) << 32;
    // SAFETY: the kernel writes at most that length.
    unsafe { bpf(Command::Describe, [object_and_len, output(&mut words)]) }?;
    Ok(words)
}

/// The index of the link's device, or 0 once that has gone or the link has been detached.
pub fn device_of(link: &PrivateFd) -> Result<u32> {
    link.with(describe).map(|[.., device, _]| device)
}

#[derive(IntoBytes)]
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProgramKind {
    SocketFilter,
    Classifier,
    Lookup,
    Xdp,
    /// It also takes frames that a driver has received in several parts.
    XdpWithParts,
}

const XDP_PROGRAM: u32 = 6;
const ATTACH_TO_LOOKUP: u32 = 36;
const ATTACH_TO_XDP: u32 = 37;

fn load(kind: ProgramKind, instructions: &[Instruction]) -> Result<OwnedFd> {
    const SOCKET_FILTER: u32 = 1;
    const CLASSIFIER: u32 = 3;
    const LOOKUP: u32 = 30;
    const HAS_FRAGS: u32 = 1 << 5;
    let (kind, attach_type, flags) = match kind {
        ProgramKind::SocketFilter => (SOCKET_FILTER, 0, 0),
        ProgramKind::Classifier => (CLASSIFIER, 0, 0),
        ProgramKind::Lookup => (LOOKUP, ATTACH_TO_LOOKUP, 0),
        ProgramKind::Xdp => (XDP_PROGRAM, ATTACH_TO_XDP, 0),
        ProgramKind::XdpWithParts => (XDP_PROGRAM, ATTACH_TO_XDP, HAS_FRAGS),
    };
    let attributes = ProgramAttributes {
        kind,
        instruction_count: instructions.len() as u32,
        instructions: input(instructions),
        license: input(c"MIT OR Apache-2.0"),
        log: [0; _],
        kernel_version: 0,
        flags,
        name: *b"sockaccel\0\0\0\0\0\0\0",
        offload_interface: 0,
        attach_type,
    };
    // SAFETY: the instructions and the license outlive the call.
    unsafe { create(Command::LoadProgram, attributes) }
}

/// Has a program that is attached to nothing change `frame`, in the calling thread's network namespace.
fn run_once(program: BorrowedFd<'_>, frame: &mut [u8]) -> Result<()> {
    let (lengths, address) = (frame.len() | frame.len() << 32, output(frame));
    let attributes = [program.as_raw_fd() as usize, lengths, address, address, 0];
    // SAFETY: the kernel reads the frame, and writes back no more than its length.
    unsafe { bpf(Command::RunOnce, attributes) }.map(drop)
}

/// An XDP program, which only a process that could attach one can load.
pub fn proof_of_privilege() -> Result<PrivateFd> {
    let mut code = Assembler::default();
    code.exit(xdp_program::PASS);
    PrivateFd::open(|| load(ProgramKind::Xdp, &code.finish()))
}

pub fn is_proof_of_privilege(file: BorrowedFd<'_>) -> bool {
    // Maps and links have types with the same numbers.
    let name = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    name.is_ok_and(|name| name.as_os_str() == "anon_inode:bpf-prog")
        && matches!(describe(file), Ok([XDP_PROGRAM, ..]))
}

/// Where the program runs: in the driver, or after the kernel has made its own packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Generic = 1 << 1,
    Native = 1 << 2,
}

/// The program stays until the returned link is closed. A link never replaces another program.
pub fn attach(program: BorrowedFd<'_>, interface: u32, hook: Hook) -> Result<OwnedFd> {
    link(program, interface, ATTACH_TO_XDP, hook as u32)
}

fn link(program: BorrowedFd<'_>, target: u32, attach_type: u32, flags: u32) -> Result<OwnedFd> {
    let attributes = [program.as_raw_fd() as u32, target, attach_type, flags];
    // SAFETY: there are no pointers.
    unsafe { create(Command::CreateLink, attributes) }
}
