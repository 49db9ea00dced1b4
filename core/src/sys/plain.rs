//! The kernel's structures as bytes. linux-raw-sys derives nothing for that.

use std::{mem, slice};

use linux_raw_sys::net::tcp_info;
use linux_raw_sys::netlink::{ifaddrmsg, ifinfomsg, ndmsg, nlattr, nlmsghdr, rtmsg};

/// # Safety
/// It must be nothing but integers, with no padding.
pub unsafe trait Plain: Copy {
    fn zeroed() -> Self {
        // SAFETY: any bytes make one.
        unsafe { mem::zeroed() }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: every byte of it is initialised.
        unsafe { slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and any bytes make one.
        unsafe { slice::from_raw_parts_mut((&raw mut *self).cast(), size_of::<Self>()) }
    }

    /// The one that `bytes` start with, and the rest of them.
    fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (own, rest) = bytes.split_at_checked(size_of::<Self>())?;
        let mut value = Self::zeroed();
        value.bytes_mut().copy_from_slice(own);
        Some((value, rest))
    }
}

macro_rules! plain {
    ($($kind:ty),*) => {$(
        // SAFETY: the kernel spells the padding of its interface out.
        unsafe impl Plain for $kind {}
    )*};
}

plain! { (), u32, [u8; 4], [u32; 5], [u8; 168], ifaddrmsg, ifinfomsg, ndmsg, nlattr, nlmsghdr, rtmsg, tcp_info }
