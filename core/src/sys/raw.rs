//! System calls that rustix lacks, or offers only in a shape that does not fit.

use std::arch::asm;
use std::ffi::c_long;

use super::{Errno, Result};

#[cfg(not(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu")))]
compile_error!("sockaccel needs x86-64 Linux with glibc");

/// # Safety
/// The arguments must be valid for the call.
#[inline(always)]
pub unsafe fn syscall<const N: usize>(number: c_long, given: [usize; N]) -> Result<usize> {
    let argument = |index: usize| given.get(index).copied().unwrap_or(0);
    let returned: isize;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the arguments.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => returned,
            in("rdi") argument(0),
            in("rsi") argument(1),
            in("rdx") argument(2),
            in("r10") argument(3),
            in("r8") argument(4),
            in("r9") argument(5),
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    match returned {
        -4095..0 => Err(Errno::from_raw_os_error(-returned as i32)),
        _ => Ok(returned as usize),
    }
}

/// A pointer as an argument that the kernel reads through.
#[inline(always)]
pub fn input<T: ?Sized>(value: &T) -> usize {
    std::ptr::from_ref(value).cast::<u8>().expose_provenance()
}

/// A pointer as an argument that the kernel writes through.
#[inline(always)]
pub fn output<T: ?Sized>(value: &mut T) -> usize {
    std::ptr::from_mut(value).cast::<u8>().expose_provenance()
}
