//! The descriptors that libibverbs opens, made private.
//!
//! It opens them at the lowest free numbers, where the program would notice and close them. It
//! reads each number from a public field at every use, so the descriptor can move.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use super::library::undisturbed;
use crate::sys::Result;
use crate::sys::private_fd::{PrivateFd, Registry, close_quietly};

pub struct Descriptor {
    pub fd: PrivateFd,
    field: *mut c_int,
}

impl Descriptor {
    /// If it fails, the library keeps its descriptor.
    ///
    /// # Safety
    /// `field` must hold an open descriptor of the library's, in an object that outlives the result.
    pub unsafe fn adopt(field: *mut c_int) -> Result<Self> {
        let mut registry = Registry::lock();
        // SAFETY: the caller vouches for `field`, which held the only copy of the old number.
        unsafe {
            let fd = registry.duplicate(BorrowedFd::borrow_raw(*field))?;
            close_quietly(OwnedFd::from_raw_fd(field.replace(fd.number())));
            Ok(Self { fd, field })
        }
    }

    /// The same for one on which the library reads events, which must not block.
    ///
    /// # Safety
    /// As for [`Self::adopt`].
    pub unsafe fn adopt_events(field: *mut c_int) -> Result<Self> {
        // SAFETY: the caller vouches for `field`.
        let events = unsafe { Self::adopt(field) }?;
        events.fd.with(|fd| rustix::io::ioctl_fionbio(fd, true))?;
        Ok(events)
    }

    /// Tells the library where the descriptor is now. For calls that allocate, this is all that
    /// can be done: a fork may hold the allocator's lock while it waits for the descriptors'.
    pub fn follow(&self) {
        self.tell(self.fd.number());
    }

    /// Keeps the number still during a call that neither blocks nor allocates.
    pub fn lend<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.fd.with(|_| {
            self.follow();
            undisturbed(call)
        })
    }

    fn tell(&self, number: c_int) {
        // SAFETY: the object is alive, and the library only reads the field.
        unsafe { AtomicI32::from_ptr(self.field) }.store(number, Relaxed);
    }
}

impl Drop for Descriptor {
    /// The library gets a copy to close, since a provider may abort if its last commands fail.
    fn drop(&mut self) {
        let out_of_the_way = self.fd.number() / 2;
        let copy = (self.fd).with(|fd| rustix::io::fcntl_dupfd_cloexec(fd, out_of_the_way));
        self.tell(copy.map_or(-1, OwnedFd::into_raw_fd));
    }
}
