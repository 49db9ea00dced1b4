//! The life cycle and the options of sockets.
//!
//! # Safety
//! An unsafe function here needs pointers that are valid for the libc call that it serves,
//! and `real` must make that call with them.

use std::ffi::{c_int, c_ulong, c_void};
use std::ptr;

use libc::{sockaddr, socklen_t};
use sockaccel_core::call::control::{self, Change};
use sockaccel_core::call::lifecycle;
use sockaccel_core::call::slow_path;
use sockaccel_core::fd::{Direction, table};
use sockaccel_core::socket::datagram;
use sockaccel_core::socket::option_names::name_of;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::Errno;
use sockaccel_core::sys::fault_guard::can_read;
use sockaccel_core::sys::hook_guard::{HookGuard, errno};
use sockaccel_core::sys::kernel_socket::OptionName;
use sockaccel_core::sys::message::{read_address, write_address};

use crate::abi::{from_c, note, then_note, to_c};
use crate::guest::with_descriptor;
use crate::{descriptors, header, vma};

const SIOCGSTAMP: c_ulong = linux_raw_sys::net::SIOCGSTAMP_OLD as c_ulong;
const SIOCGSTAMPNS: c_ulong = linux_raw_sys::net::SIOCGSTAMPNS_OLD as c_ulong;

pub fn socket(family: c_int, kind: c_int, protocol: c_int, real: impl Fn() -> c_int) -> c_int {
    then_note(with_descriptor(real), |guard, fd| {
        lifecycle::created(guard, fd, family, kind, protocol)
    })
}

pub fn bind(fd: c_int, real: impl Fn() -> c_int) -> c_int {
    if table::is_udp(fd) {
        return readdress(fd, real);
    }
    then_note(real(), |guard, _| lifecycle::bound(guard, fd))
}

pub fn listen(fd: c_int, real: impl Fn() -> c_int) -> c_int {
    then_note(real(), |guard, _| lifecycle::listening(guard, fd))
}

pub fn accept(listener: c_int, real: impl Fn() -> c_int) -> c_int {
    then_note(with_descriptor(real), |guard, fd| {
        lifecycle::accepted(guard, listener, fd)
    })
}

pub unsafe fn connect(
    fd: c_int,
    address: *const sockaddr,
    len: socklen_t,
    real: impl Fn() -> c_int,
) -> c_int {
    if table::is_udp(fd) {
        return readdress(fd, real);
    }
    if !table::is_known(fd)
        || (len as usize) < size_of::<libc::sa_family_t>()
        || !can_read(address.cast::<libc::sa_family_t>(), 1)
    {
        return real();
    }
    // SAFETY: the program passes `len` bytes of address.
    let (family, peer) = unsafe {
        (
            address.cast::<libc::sa_family_t>().read_unaligned(),
            read_address(address, len),
        )
    };
    if c_int::from(family) == libc::AF_UNSPEC {
        note(|guard| lifecycle::disconnecting(guard, fd));
    } else if table::has_borrowed() {
        note(|guard| lifecycle::connecting(guard, fd));
    }
    let returned = real();
    if let Some(peer) =
        peer.filter(|_| returned == 0 || [libc::EINPROGRESS, libc::EINTR].contains(&errno()))
    {
        note(|guard| lifecycle::connected(guard, fd, peer));
    }
    returned
}

fn readdress(fd: c_int, real: impl Fn() -> c_int) -> c_int {
    on_datagram(|guard| datagram::control::readdress(guard, fd, || from_c(real())))
        .map_or_else(real, to_c)
}

/// Notes a change that may leave work for the service thread.
fn on_datagram<T>(change: impl FnOnce(&HookGuard) -> T) -> Option<T> {
    note(|guard| {
        let outcome = change(guard);
        lifecycle::start_service(guard);
        outcome
    })
}

pub fn shutdown(fd: c_int, how: c_int, real: impl Fn() -> c_int) -> c_int {
    match note(|guard| lifecycle::shutting_down(guard, fd, how)) {
        Some(true) => 0,
        _ => real(),
    }
}

pub fn change(fd: c_int, change: (Change, &'static str), real: impl Fn() -> c_int) -> c_int {
    change_option(fd, change, None, real)
}

fn change_option(
    fd: c_int,
    change: (Change, &'static str),
    option: Option<OptionName>,
    real: impl Fn() -> c_int,
) -> c_int {
    let changed = note(|guard| control::change(guard, fd, change, option, || from_c(real())));
    changed.map_or_else(real, to_c)
}

pub unsafe fn set_option(
    fd: c_int,
    option: OptionName,
    value: *const c_void,
    len: socklen_t,
    real: impl Fn() -> c_int,
) -> c_int {
    let kind_of = || note(|guard| control::change_by(guard, option))?;
    match table::is_known(fd).then(kind_of).flatten() {
        kind if table::is_udp(fd) && kind != Some(Change::Blocking) => {
            let value = ptr::slice_from_raw_parts(value.cast::<u8>(), len as usize);
            // SAFETY: the kernel has just read it.
            let value = || unsafe { value.as_ref() }.unwrap_or_default();
            on_datagram(|guard| {
                datagram::control::set_option(guard, fd, option, value, || from_c(real()))
            })
            .map_or_else(real, to_c)
        }
        Some(Change::Blocking) => then_note(
            change(fd, (Change::Blocking, name_of(option)), real),
            |guard, _| {
                // SAFETY: the kernel has just read a timeval, which starts with the seconds.
                control::limit_set(guard, fd, option, unsafe {
                    value.cast::<i64>().read_unaligned()
                })
            },
        ),
        Some(kind) => change_option(fd, (kind, name_of(option)), Some(option), real),
        None => real(),
    }
}

/// `report` gets an error that we hold for SO_ERROR.
fn inspect_option(
    fd: c_int,
    option: Option<OptionName>,
    real: impl Fn() -> c_int,
    report: impl FnOnce(Errno),
) -> c_int {
    let ask = || note(|guard| control::inspect(guard, fd, option, || from_c(real())));
    let Some(outcome) = table::is_known(fd).then(ask).flatten() else {
        return real();
    };
    to_c(outcome.map(|(returned, error)| {
        error.map(report);
        returned
    }))
}

pub fn inspect(fd: c_int, real: impl Fn() -> c_int) -> c_int {
    inspect_option(fd, None, real, |_| ())
}

/// getsockname for `end` 0, and getpeername for 1.
pub unsafe fn get_address(
    fd: c_int,
    end: usize,
    (address, len): (*mut sockaddr, *mut socklen_t),
    real: impl Fn() -> c_int,
) -> c_int {
    let original = || note(|guard| control::original_addresses(guard, fd))?;
    let Some(original) = table::is_known(fd)
        .then(original)
        .flatten()
        .filter(|_| can_read(len, 1))
    else {
        return inspect(fd, real);
    };
    // SAFETY: the program passes a length.
    let mut room = unsafe { len.read_unaligned() };
    let returned = real();
    if returned == 0 {
        // SAFETY: the kernel has just written an address of the same family there.
        unsafe { write_address(original[end], address, &mut room) };
    }
    returned
}

pub unsafe fn get_option(
    fd: c_int,
    option: OptionName,
    (value, len): (*mut c_void, *mut socklen_t),
    real: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        match option {
            vma::GET_API if fd == -1 => return vma::get_api(value, len),
            (header::LEVEL, name) => return header::answer(fd, name, value, len),
            _ => {}
        }
    }
    if [control::TCP_INFO, control::MEMORY_INFO].contains(&option) && table::is_known(fd) {
        return then_note(
            inspect_option(fd, Some(option), real, |_| ()),
            |guard, _| {
                // SAFETY: the kernel has just written the length, and that many bytes.
                let value =
                    unsafe { ptr::slice_from_raw_parts_mut(value.cast(), *len as usize).as_mut() };
                if let Some(value) = value {
                    control::correct(guard, fd, option, value);
                }
            },
        );
    }
    if option != (libc::IPPROTO_TCP, libc::TCP_ZEROCOPY_RECEIVE) {
        return inspect_option(fd, Some(option), real, |error| {
            let bytes = error.raw_os_error().to_ne_bytes();
            // SAFETY: the kernel has just written the length.
            let len = bytes.len().min(unsafe { *len } as usize);
            // SAFETY: and that many bytes of an int.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), value.cast(), len) };
        });
    }
    to_c(slow_path::run_on_kernel(
        fd,
        Direction::Receive,
        0,
        "TCP_ZEROCOPY_RECEIVE",
        || from_c(real()),
    ))
}

pub unsafe fn ioctl(
    fd: c_int,
    request: c_ulong,
    argument: *mut c_void,
    real: impl Fn() -> c_int,
) -> c_int {
    if !table::is_known(fd) {
        return real();
    }
    // The kernel ignores the upper half, which callers that pass an int leave sign-extended.
    match c_ulong::from(request as u32) {
        libc::FIONBIO => change(fd, (Change::Blocking, "O_NONBLOCK"), real),
        libc::FIOASYNC => change(fd, (Change::Delivery, "O_ASYNC"), real),
        // These ask about the kernel's last datagram.
        SIOCGSTAMP | SIOCGSTAMPNS if table::is_udp(fd) => {
            descriptors::hand_over(fd, Reason::UnservedCall, "SIOCGSTAMP", real)
        }
        libc::FIONCLEX => descriptors::keep_across_exec(fd, real),
        request @ (libc::FIONREAD | libc::TIOCOUTQ | libc::SIOCOUTQNSD) => {
            let count = argument.cast::<c_int>();
            // SAFETY: the kernel has just written the int.
            let on_kernel = || from_c(real()).map(|_| unsafe { count.read_unaligned() } as usize);
            let ask = |guard: &_| match request {
                libc::FIONREAD => control::unread(guard, fd, on_kernel),
                _ => control::outgoing(guard, fd, request != libc::TIOCOUTQ, on_kernel),
            };
            let Some(unread) = note(ask) else {
                return real();
            };
            // SAFETY: the program passes an int to be written.
            let report = |&unread: &usize| unsafe { count.write_unaligned(unread as c_int) };
            to_c(unread.inspect(report).map(|_| 0))
        }
        _ => real(),
    }
}
