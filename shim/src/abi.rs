//! Between C's conventions and ours.

use std::ffi::{c_int, c_long, c_uint, c_void};
use std::mem;

use libc::{iovec, msghdr, sockaddr, socklen_t};
use sockaccel_core::fd::table;
use sockaccel_core::socket::options::REPORT_UNREAD;
use sockaccel_core::socket::stream::Report;
use sockaccel_core::sys::fault_guard::{can_read, can_write};
use sockaccel_core::sys::hook_guard::{HookGuard, errno, set_errno};
use sockaccel_core::sys::message::Message;
use sockaccel_core::sys::{Errno, Result, side_stack};

/// An argument or a result, as it fits in a register.
pub trait Word: Copy {
    fn from_word(word: c_long) -> Self;
    fn to_word(self) -> c_long;
}

macro_rules! words {
    ($([$($pointee:ident)?] $type:ty;)*) => {$(
        impl$(<$pointee>)? Word for $type {
            #[inline]
            fn from_word(word: c_long) -> Self {
                word as Self
            }

            #[inline]
            fn to_word(self) -> c_long {
                self as c_long
            }
        }
    )*};
}

words! { [] c_int; [] c_uint; [] i64; [] u64; [] isize; [] usize; [T] *const T; [T] *mut T; }

impl Word for () {
    fn from_word(_: c_long) {}

    fn to_word(self) -> c_long {
        0
    }
}

/// Reads what a libc call returned.
#[inline]
pub fn from_c(returned: impl Word) -> Result<usize> {
    usize::try_from(returned.to_word()).map_err(|_| Errno::from_raw_os_error(errno()))
}

#[inline]
pub fn to_c<R: Word>(result: Result<usize>) -> R {
    R::from_word(result.map_or_else(fail, |value| value as c_long))
}

#[cold]
fn fail(error: Errno) -> c_long {
    set_errno(error.raw_os_error());
    -1
}

/// Runs bookkeeping, unless the call is one to pass through. It leaves errno alone.
#[inline]
pub fn note<T>(bookkeeping: impl FnOnce(&HookGuard) -> T) -> Option<T> {
    HookGuard::enter().map(|guard| side_stack::run(&guard, || bookkeeping(&guard)))
}

/// Runs bookkeeping on a call's result, if it has succeeded.
#[inline]
pub fn then_note(returned: c_int, bookkeeping: impl FnOnce(&HookGuard, c_int)) -> c_int {
    if returned >= 0 {
        note(|guard| bookkeeping(guard, returned));
    }
    returned
}

/// Whether it is neither null nor readable. Without a descriptor of ours, a fault is not caught.
#[inline]
pub fn is_bad<T>(pointer: *const T) -> bool {
    !pointer.is_null() && (table::highest_known() < 0 || !can_read(pointer, 1))
}

/// Gives `None` for a bad pointer, and `Some(None)` for null.
///
/// # Safety
/// Any bytes there must be a valid `T`.
#[inline]
pub unsafe fn read<T: Copy>(pointer: *const T) -> Option<Option<T>> {
    // SAFETY: it is null or readable.
    (!is_bad(pointer)).then(|| unsafe { pointer.as_ref() }.copied())
}

/// # Safety
/// Both must be the call's to write.
#[inline(always)]
pub unsafe fn can_take_address(address: *mut sockaddr, len: *mut socklen_t) -> bool {
    const LONGEST: usize = size_of::<libc::sockaddr_in6>();
    // SAFETY: both are this call's to write, and the length is read only once it can be.
    unsafe {
        can_write(len, 1)
            && can_write(
                address.cast::<u8>(),
                LONGEST.min(len.read_unaligned() as usize),
            )
    }
}

#[inline]
pub fn one(iov_base: *mut c_void, iov_len: usize) -> iovec {
    iovec { iov_base, iov_len }
}

#[inline]
pub fn message(
    list: *const iovec,
    count: usize,
    address: *const sockaddr,
    len: socklen_t,
) -> msghdr {
    msghdr {
        msg_name: address.cast_mut().cast(),
        msg_namelen: len,
        msg_iov: list.cast_mut(),
        msg_iovlen: count,
        // SAFETY: zeros are a valid msghdr.
        ..unsafe { mem::zeroed() }
    }
}

/// Fills in what the kernel would have after a `recvmsg` on a stream, which reports no source.
///
/// # Safety
/// Its control data must be this call's to write.
#[inline(always)]
pub unsafe fn describe_received(message: &mut msghdr, flags: c_int, Report { time, left }: Report) {
    const LONGEST_REPORT: usize = 128;
    if !message.msg_name.is_null() {
        message.msg_namelen = 0;
    }
    let (control, room) = (message.msg_control.cast::<u8>(), message.msg_controllen);
    // SAFETY: the control data is this call's to write, and is written only if it can be. Linux
    // returns the bytes all the same.
    unsafe {
        let may_report = (time.is_some() || left.is_some())
            && (control.is_null() || can_write(control, room.min(LONGEST_REPORT)));
        let mut message = Message::new(message);
        let mut description = message.describe(flags & libc::MSG_CMSG_CLOEXEC);
        if let Some((timestamps, arrived)) = time.filter(|_| may_report) {
            timestamps.write(&mut description, arrived);
        }
        if let Some(left) = left.filter(|_| may_report) {
            description.add(REPORT_UNREAD, &(left as c_int).to_ne_bytes());
        }
    }
}

/// Whether Linux would get past a stream's address, which it then ignores.
#[inline(always)]
pub fn is_name_accepted(name: *const c_void, len: socklen_t, is_sent: bool) -> bool {
    let copied = size_of::<libc::sockaddr_storage>().min(len as usize);
    name.is_null() || len as c_int >= 0 && (!is_sent || can_read(name.cast::<u8>(), copied))
}

/// The same for `sendto`, which also refuses an address that is too long.
#[inline(always)]
pub fn is_destination_accepted(address: *const sockaddr, len: socklen_t) -> bool {
    len as usize <= size_of::<libc::sockaddr_storage>()
        && is_name_accepted(address.cast(), len, true)
}
