//! Copies of packets that a program holds on to, through libvma's interface.

use std::os::fd::RawFd;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::hook_guard::HookGuard;
use super::per_process::PerProcess;
use super::{Errno, Result, lock};

/// By address, each with the descriptor that it came from. They outlive their sockets.
static PACKETS: PerProcess<Mutex<FxHashMap<usize, Packet>>> = PerProcess::new();

type Packet = (RawFd, Vec<u8>);

/// Room for a packet. Its address is its name.
pub fn allocate(_: &HookGuard, fd: RawFd, len: usize) -> Result<*mut u8> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| Errno::NOMEM)?;
    Ok(enter(fd, bytes))
}

fn enter(fd: RawFd, mut bytes: Vec<u8>) -> *mut u8 {
    let start = bytes.as_mut_ptr();
    lock(PACKETS.get()).insert(start.addr(), (fd, bytes));
    start
}

/// Gives back the room that the packet does not need, and returns its new name.
///
/// # Safety
/// Its first `len` bytes must have been written.
pub unsafe fn trim(_: &HookGuard, packet: *mut u8, len: usize) -> *mut u8 {
    let Some((fd, mut bytes)) = lock(PACKETS.get()).remove(&packet.addr()) else {
        return packet;
    };
    // SAFETY: the caller vouches for them.
    unsafe { bytes.set_len(len) };
    // An empty one would have no address of its own.
    bytes.shrink_to(1);
    enter(fd, bytes)
}

pub fn free(_: &HookGuard, fd: RawFd, packet: *mut u8) -> Result<()> {
    let mut packets = lock(PACKETS.get());
    (packets.get(&packet.addr()).filter(|(from, _)| *from == fd)).ok_or(Errno::NOENT)?;
    packets.remove(&packet.addr());
    Ok(())
}
