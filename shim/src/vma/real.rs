//! The definitions that ours hide, for calls that the program has not made in this form.

use std::ffi::{c_int, c_void};

use libc::{epoll_event, fd_set, msghdr, nfds_t, pollfd, sigset_t, timespec};

use crate::hook::Next;

macro_rules! hidden {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[expect(non_upper_case_globals)]
        mod next {
            use super::Next;
            $(pub static $name: Next = Next::new(concat!(stringify!($name), "\0"));)*
        }

        /// Called before any is needed, since dlsym is not safe in a signal handler, and before libc's
        /// symbols are made to name our hooks.
        pub fn look_up() {
            $(next::$name.address();)*
        }

        $(pub unsafe fn $name($($argument: $type),*) -> $result {
            type Real = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: this is libc's signature.
            unsafe { std::mem::transmute::<*mut c_void, Real>(next::$name.address())($($argument),*) }
        })*
    };
}

hidden! {
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    ppoll(entries: *mut pollfd, count: nfds_t, limit: *const timespec, mask: *const sigset_t) -> c_int;
    pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
        limit: *const timespec, mask: *const sigset_t) -> c_int;
    epoll_pwait(set: c_int, events: *mut epoll_event, count: c_int, milliseconds: c_int,
        mask: *const sigset_t) -> c_int;
}
