//! Other libraries: those that wrap what we hook, and those that would look past our hooks.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use sockaccel_core::socket::ban;
use sockaccel_core::sys::elf::{self, Object};
use sockaccel_core::sys::{clock, fork_guard, thread};

use crate::abi::note;

/// A name that we hook, and the definition that ours hides.
type Hook = (&'static CStr, *mut c_void);

/// A ring never calls the next definition of these.
const TRANSFERS: [&CStr; 10] = [
    c"read",
    c"readv",
    c"recv",
    c"recvfrom",
    c"recvmsg",
    c"write",
    c"writev",
    c"send",
    c"sendto",
    c"sendmsg",
];

/// Called at start-up.
pub fn survey(hooks: impl Iterator<Item = Hook>) {
    let Some(libc) = Object::libc() else {
        return;
    };
    if let Some(own) = libc.function(c"clock_gettime") {
        // SAFETY: that is what it is.
        unsafe { clock::read_by(own) };
    }
    thread::find_count();
    if elf::has_race_detector(libc) {
        return fork_guard::stand_down();
    }
    let is_foreign = |(name, next): &Hook| !libc.contains(*next) && TRANSFERS.contains(name);
    let mut wrappers = hooks
        .filter(is_foreign)
        .filter_map(|(_, next)| Object::containing(next));
    ban::IS_WRAPPED.store(wrappers.any(is_linked_wrapper), SeqCst);
}

/// Whoever preloads a library behind ours has chosen the order. Before glibc 2.34, libpthread
/// has these calls too.
fn is_linked_wrapper(library: Object) -> bool {
    let path = library.path.to_string_lossy();
    let name = path.rsplit('/').next().unwrap_or_default();
    let preloads = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    name != "libpthread.so.0" && !preloads.to_string_lossy().contains(name)
}

/// Called before a dlopen. What it loads with RTLD_DEEPBIND, and dlsym on the handle that it gives,
/// look in libc before they look in us. So libc's table of symbols is made to name our hooks.
pub fn loading(hooks: impl Iterator<Item = Hook>) {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.load(SeqCst) {
        note(|_| {
            let libc = Object::libc().filter(|_| !IS_DONE.swap(true, SeqCst))?;
            // A hook's address, taken by name, is that of whoever stands in front of us.
            let own = Object::containing(is_linked_wrapper as *const c_void)?;
            let changes =
                hooks.filter_map(|(name, next)| Some((name, [next, own.function(name)?])));
            // SAFETY: each hook stands for the function that it hides.
            unsafe { libc.redirect(changes) }.ok()
        });
    }
}
