//! The other side of `sockaccel.h`, whose functions are socket options of a level of our own.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use libc::socklen_t;
use sockaccel_core::call::extras;
use sockaccel_core::stats::Path;
use sockaccel_core::sys::Errno;

use crate::abi::to_c;
use crate::vma::inside;

pub const LEVEL: c_int = 0x5341;
const STATUS: c_int = 1;
const WAIT: c_int = 2;

/// `struct sockaccel_status`.
#[repr(C)]
struct Status {
    on_ring: c_int,
    path: [u8; 16],
    reason: [u8; 32],
    cause: [u8; 36],
}

fn terminated<const ROOM: usize>(text: &str) -> [u8; ROOM] {
    std::array::from_fn(|index| {
        *text
            .as_bytes()
            .get(index)
            .filter(|_| index + 1 < ROOM)
            .unwrap_or(&0)
    })
}

/// # Safety
/// `value` must have room for `len` bytes.
pub unsafe fn answer(fd: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int {
    // SAFETY: the program passes a length.
    let room =
        (!value.is_null() && !len.is_null()).then(|| unsafe { len.read_unaligned() } as usize);
    let outcome = match name {
        STATUS if room >= Some(size_of::<Status>()) => inside(|guard| {
            let standing = extras::standing(guard, fd).ok_or(Errno::NOTSOCK)?;
            let status = Status {
                on_ring: standing.path.is_ok().into(),
                path: terminated(standing.path.unwrap_or(Path::Kernel).name()),
                reason: terminated(standing.path.err().map_or("", |reason| reason.name())),
                cause: terminated(standing.cause.unwrap_or_default()),
            };
            // SAFETY: there is room.
            unsafe { value.cast::<Status>().write_unaligned(status) };
            Ok(())
        }),
        WAIT if room == Some(size_of::<c_int>()) => {
            // SAFETY: the program passes its milliseconds.
            let limit = u64::try_from(unsafe { value.cast::<c_int>().read_unaligned() });
            inside(|guard| {
                extras::await_ring(
                    guard,
                    fd,
                    limit.map_or(Duration::MAX, Duration::from_millis),
                )
            })
        }
        _ => Err(Errno::INVAL),
    };
    to_c(outcome.map(|()| 0))
}
