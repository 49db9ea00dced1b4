//! What programs that were written for libvma call: the dummy send, and `vma_get_api`'s table.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the call that it serves.

pub mod callbacks;
pub mod dummy;
pub mod real;
pub mod waits;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use libc::{iovec, sockaddr, socklen_t};
use sockaccel_core::call::{callbacks::register, extras};
use sockaccel_core::fd::table;
use sockaccel_core::socket::wishes;
use sockaccel_core::sys::hook_guard::HookGuard;
use sockaccel_core::sys::kernel_socket::OptionName;
use sockaccel_core::sys::{Errno, Result, packets, panic};

use crate::abi::{from_c, note, one, to_c};

// Our own hooks, as the program reaches them: importing them would close a circle. A thread can be cancelled inside.
unsafe extern "C-unwind" {
    fn recvmsg(fd: c_int, message: *mut libc::msghdr, flags: c_int) -> isize;
    fn recvfrom(
        fd: c_int,
        buffer: *mut c_void,
        len: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_len: *mut socklen_t,
    ) -> isize;
}

pub const GET_API: OptionName = (libc::SOL_SOCKET, 2800);
const ZERO_COPY: c_int = 0x4_0000;
const ONLY_ZERO_COPY: c_int = 0x100_0000;
/// No datagram is longer.
const LONGEST_PACKET: usize = 1 << 16;

/// `struct vma_api_t`.
#[repr(C)]
struct Api {
    register_recv_callback: extern "C" fn(c_int, usize, usize) -> c_int,
    recvfrom_zcopy: unsafe extern "C-unwind" fn(
        c_int,
        *mut c_void,
        usize,
        *mut c_int,
        *mut sockaddr,
        *mut socklen_t,
    ) -> c_int,
    free_packets: unsafe extern "C" fn(c_int, *const PacketHead, usize) -> c_int,
    add_conf_rule: unsafe extern "C" fn(*const c_char) -> c_int,
    thread_offload: extern "C" fn(c_int, usize) -> c_int,
    socketxtreme_poll: extern "C" fn() -> c_int,
    get_socket_rings_num: extern "C" fn(c_int) -> c_int,
    get_socket_rings_fds: unsafe extern "C" fn(c_int, *mut c_int, c_int) -> c_int,
    get_socket_tx_ring_fd: extern "C" fn(c_int) -> c_int,
    others: [extern "C" fn() -> c_int; 10],
    supported: u64,
    ioctl: extern "C" fn() -> c_int,
}

static API: Api = Api {
    register_recv_callback,
    recvfrom_zcopy,
    free_packets,
    add_conf_rule,
    thread_offload,
    socketxtreme_poll: unsupported,
    get_socket_rings_num,
    get_socket_rings_fds,
    get_socket_tx_ring_fd,
    others: [unsupported; _],
    // The first five slots, and the three about a socket's rings.
    supported: 0b1_1111 | 0b111 << 10,
    ioctl: unsupported,
};

/// `struct vma_packet_t`, which its buffers follow.
#[repr(C)]
#[derive(Clone, Copy)]
struct PacketHead {
    id: *mut u8,
    buffers: usize,
}

/// `struct vma_packets_t`, with one packet.
#[repr(C)]
struct OnePacket {
    count: usize,
    head: PacketHead,
    buffer: iovec,
}

pub unsafe fn get_api(value: *mut c_void, len: *mut socklen_t) -> c_int {
    // SAFETY: the program passes room for a pointer, and its size.
    unsafe {
        if value.is_null() || len.is_null() || (len.read_unaligned() as usize) < size_of::<&Api>() {
            return to_c(Err(Errno::INVAL));
        }
        value.cast::<&Api>().write_unaligned(&API);
    }
    0
}

/// Runs `work` as a hook would.
pub(crate) fn inside<T>(work: impl FnOnce(&HookGuard) -> Result<T>) -> Result<T> {
    panic::contain(|| note(work))
        .flatten()
        .unwrap_or(Err(Errno::INVAL))
}

extern "C" fn unsupported() -> c_int {
    to_c(Err(Errno::OPNOTSUPP))
}

extern "C" fn register_recv_callback(fd: c_int, function: usize, context: usize) -> c_int {
    real::look_up();
    to_c(inside(|guard| register(guard, fd, function, context)).map(|()| 0))
}

/// The packet is a copy, which the program may keep for as long as it likes.
unsafe extern "C-unwind" fn recvfrom_zcopy(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: *mut c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> c_int {
    // SAFETY: the program passes its flags.
    let Some(flags) = (unsafe { flags.as_mut() }) else {
        return to_c(Err(Errno::INVAL));
    };
    let plain = *flags & !(ZERO_COPY | ONLY_ZERO_COPY);
    // SAFETY: the arguments are the program's, or else a packet's room.
    let receive =
        |start, len, flags| from_c(unsafe { recvfrom(fd, start, len, flags, from, from_len) });
    let may_lend = table::is_known(fd) && !buffer.is_null() && len >= size_of::<OnePacket>();
    if !may_lend && *flags & ONLY_ZERO_COPY != 0 {
        return to_c(Err(Errno::NOBUFS));
    }
    *flags = plain;
    if !may_lend {
        return to_c(receive(buffer, len, plain));
    }
    let lend = |room: *mut u8| {
        let received = receive(
            room.cast(),
            LONGEST_PACKET,
            plain & !(libc::MSG_WAITALL | libc::MSG_TRUNC),
        );
        let Ok(len @ 1..) = received else {
            let _ = inside(|guard| packets::free(guard, fd, room));
            return received;
        };
        // SAFETY: they have just been received.
        let id = inside(|guard| Ok(unsafe { packets::trim(guard, room, len) })).unwrap_or(room);
        let packet = OnePacket {
            count: 1,
            head: PacketHead { id, buffers: 1 },
            buffer: one(id.cast(), len),
        };
        // SAFETY: the program's buffer has room.
        unsafe { buffer.cast::<OnePacket>().write_unaligned(packet) };
        *flags |= ZERO_COPY;
        Ok(len)
    };
    to_c(inside(|guard| packets::allocate(guard, fd, LONGEST_PACKET)).and_then(lend))
}

/// libvma steps over a packet's head alone, whatever buffers follow it.
unsafe extern "C" fn free_packets(fd: c_int, list: *const PacketHead, count: usize) -> c_int {
    // SAFETY: the program passes `count` of them.
    let id_of = |index| unsafe { list.add(index).read_unaligned() }.id;
    let free = |guard: &_| (0..count).try_for_each(|index| packets::free(guard, fd, id_of(index)));
    match list.is_null() && count > 0 {
        true => to_c(Err(Errno::INVAL)),
        false => to_c(inside(free).map(|()| 0)),
    }
}

/// Like libvma's, it returns an error's number.
unsafe extern "C" fn add_conf_rule(line: *const c_char) -> c_int {
    // SAFETY: the program passes a string.
    let line =
        ptr::NonNull::new(line.cast_mut()).map(|line| unsafe { CStr::from_ptr(line.as_ptr()) });
    let add = |guard: &_| extras::add_rule(guard, &line.ok_or(Errno::INVAL)?.to_string_lossy());
    inside(add).map_or_else(Errno::raw_os_error, |()| 0)
}

extern "C" fn thread_offload(is_offloaded: c_int, thread: usize) -> c_int {
    match wishes::choose_for_thread(thread, is_offloaded != 0) {
        true => 0,
        false => to_c(Err(Errno::NOMEM)),
    }
}

extern "C" fn get_socket_rings_num(fd: c_int) -> c_int {
    to_c(inside(|guard| {
        Ok(extras::ring_descriptors(guard, fd)?.len())
    }))
}

unsafe extern "C" fn get_socket_rings_fds(fd: c_int, rings: *mut c_int, room: c_int) -> c_int {
    let room = usize::try_from(room)
        .ok()
        .filter(|&room| room > 0 && !rings.is_null());
    to_c(inside(|guard| {
        let found = extras::ring_descriptors(guard, fd)?;
        let count = found.len().min(room.ok_or(Errno::INVAL)?);
        // SAFETY: the program passes that room.
        unsafe { ptr::copy_nonoverlapping(found.as_ptr(), rings, count) };
        Ok(count)
    }))
}

/// A ring sends and receives, and a flow uses one for both.
extern "C" fn get_socket_tx_ring_fd(fd: c_int) -> c_int {
    let first = |guard: &_| {
        extras::ring_descriptors(guard, fd)?
            .first()
            .copied()
            .ok_or(Errno::NOENT)
    };
    to_c(inside(first).map(|ring| ring as usize))
}
