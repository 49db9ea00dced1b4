//! Asking which BPF programs are on a hook. It takes CAP_NET_ADMIN.

use crate::sys::raw::{output, syscall};
use crate::sys::seccomp;

const PROGRAM_QUERY: usize = 16;
/// BPF_MPROG_MAX, and BPF_CGROUP_MAX_PROGS.
const MOST_PROGRAMS: usize = 64;

/// The part of `union bpf_attr` for that command.
#[derive(Default)]
#[repr(C)]
struct Query {
    target: u32,
    hook: u32,
    flags: u32,
    _attach_flags: u32,
    ids: usize,
    count: u32,
    _padding: u32,
    _other_arrays: [usize; 3],
    revision: u64,
}

#[derive(Hash)]
pub(super) struct Programs {
    /// It starts again once the hook has been empty.
    revision: u64,
    ids: [u32; MOST_PROGRAMS],
}

/// Gives `None` if there is none, or the kernel will not tell. `target` is an interface or a descriptor.
pub(super) fn on(target: u32, hook: u32, flags: u32) -> Option<Programs> {
    (!seccomp::is_restricted()).then_some(())?;
    let mut ids = [0u32; MOST_PROGRAMS];
    let mut query = Query {
        target,
        hook,
        flags,
        ids: output(&mut ids),
        count: MOST_PROGRAMS as u32,
        ..Query::default()
    };
    let arguments = [PROGRAM_QUERY, output(&mut query), size_of::<Query>()];
    // SAFETY: the kernel writes within `query`, and at most `count` ids.
    let asked = unsafe { syscall(libc::SYS_bpf, arguments) };
    let is_told = matches!(asked, Ok(_) | Err(crate::sys::Errno::NOSPC));
    let revision = query.revision;
    (is_told && query.count > 0).then_some(Programs { revision, ids })
}
