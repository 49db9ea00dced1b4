//! Calls that need our thread or our descriptors out of the way, or that would forbid what we do.

use std::ffi::{c_int, c_uint, c_ulong};

use sockaccel_core::call::guest;
use sockaccel_core::sys::fault_guard::can_read;
use sockaccel_core::sys::hook_guard::{HookGuard, errno, set_errno};

use crate::abi::then_note;
use crate::abi::{from_c, note, to_c};

/// Makes a call again once we have let go, if it `is_short` of something that we may hold.
#[inline]
pub fn with_room<R: Copy>(real: impl Fn() -> R, is_short: impl Fn(R) -> bool) -> R {
    let before = errno();
    match real() {
        refused if is_short(refused) && note(guest::let_go) == Some(true) => {
            set_errno(before);
            real()
        }
        returned => returned,
    }
}

/// For a call that returns a descriptor or -1.
#[inline]
pub fn with_descriptor(real: impl Fn() -> c_int) -> c_int {
    with_room(real, |returned| returned < 0 && errno() == libc::EMFILE)
}

/// For a call that starts a thread or a process, and returns an error number.
pub fn with_task(real: impl Fn() -> c_int) -> c_int {
    with_room(real, |error| error == libc::EAGAIN)
}

/// unshare or setns. A second thread does not mind these namespaces, and ours stays with the flows.
pub fn change_namespaces(flags: c_int, real: impl Fn() -> c_int) -> c_int {
    const OF_ONE_THREAD: c_int =
        libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP;
    match flags != 0 && flags & !OF_ONE_THREAD == 0 {
        true => real(),
        false => {
            note(|guard| guest::without_thread(guard, || from_c(real()))).map_or_else(real, to_c)
        }
    }
}

pub fn lock_memory(real: impl Fn() -> c_int) -> c_int {
    note(|guard| guest::locking_memory(guard, || from_c(real()))).map_or_else(real, to_c)
}

pub fn set_limit(resource: c_uint, limit: *const libc::rlimit, real: impl Fn() -> c_int) -> c_int {
    // SAFETY: it has just proved readable.
    let soft = can_read(limit, 1).then(|| unsafe { limit.read_unaligned() }.rlim_cur);
    match (resource, soft) {
        (libc::RLIMIT_NPROC, Some(0)) => _ = note(guest::forbidding_threads),
        // Our waits poll, which takes no more descriptors than the limit.
        (libc::RLIMIT_NOFILE, Some(..8)) => _ = note(guest::let_go),
        _ => {}
    }
    real()
}

/// A call that changes the credentials or the sandbox of the calling thread alone.
pub fn confine_thread(real: impl Fn() -> c_int) -> c_int {
    then(real, guest::renew_thread)
}

fn then(real: impl Fn() -> c_int, follow: fn(&HookGuard)) -> c_int {
    then_note(real(), |guard, _| follow(guard))
}

pub fn concerns_thread(option: c_int) -> bool {
    use libc::*;
    [
        PR_SET_SECCOMP,
        PR_SET_KEEPCAPS,
        PR_SET_SECUREBITS,
        PR_SET_NO_NEW_PRIVS,
        PR_CAPBSET_DROP,
    ]
    .contains(&option)
}

pub fn prctl(option: c_int, [mode, program]: [c_ulong; 2], real: impl Fn() -> c_int) -> c_int {
    match (option, mode as u32) {
        (libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT) => filter(false, real),
        (libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER) if program != 0 => filter(true, real),
        (libc::PR_SET_NO_NEW_PRIVS, _) => then(real, guest::follow_no_new_privs),
        _ if concerns_thread(option) => confine_thread(real),
        _ => real(),
    }
}

/// Libraries ask what the kernel offers by calls that have to fail.
pub fn seccomp(operation: u32, flags: u32, program: c_ulong, real: impl Fn() -> c_int) -> c_int {
    // The child would wait for its own listener.
    let can_be_tried = c_ulong::from(flags) & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER == 0;
    match operation {
        libc::SECCOMP_SET_MODE_STRICT if flags == 0 && program == 0 => filter(false, real),
        libc::SECCOMP_SET_MODE_FILTER if program != 0 => filter(can_be_tried, real),
        _ => real(),
    }
}

fn filter(can_be_tried: bool, real: impl Fn() -> c_int) -> c_int {
    let install = || real() >= 0;
    note(|guard| guest::filtering(guard, can_be_tried.then_some(&install)));
    confine_thread(real)
}
