//! The BPF programs on each interface's tcx hooks. They come and go with no notice, so they are
//! listed and compared.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use crate::sys::network::{self, InterfaceKind};
use crate::sys::raw::{output, syscall};
use crate::sys::{Result, seccomp};

const PROGRAM_QUERY: usize = 16;
const INGRESS: u32 = 46;
const EGRESS: u32 = 47;
/// BPF_MPROG_MAX.
const MOST_PROGRAMS: usize = 64;

/// The part of `union bpf_attr` for that command.
#[derive(Default)]
#[repr(C)]
struct Query {
    interface: u32,
    hook: u32,
    _flags: [u32; 2],
    ids: usize,
    count: u32,
    _padding: u32,
    _other_arrays: [usize; 3],
    revision: u64,
}

/// A digest of every program, or `None` if there is none, or the kernel will not tell. Each question
/// waits for the machine's RTNL lock. The `named` interfaces may get an XDP ring.
pub fn digest(named: &[String]) -> Result<Option<u64>> {
    let mut hasher = None;
    for interface in network::interfaces()? {
        // The model NIC takes its frames on the way in, with a program that only CAP_SYS_ADMIN
        // could tell from a rule. No real verbs device is a veth.
        let matters = |hook| match interface.kind {
            InterfaceKind::Veth if hook == INGRESS => {
                named.contains(&interface.name) || network::xdp_program_on(&interface).is_some()
            }
            InterfaceKind::Ipoib(_) => hook == EGRESS,
            _ => true,
        };
        let hooks = [EGRESS, INGRESS]
            .into_iter()
            .filter(|_| !seccomp::is_restricted());
        for programs in
            hooks.filter_map(|hook| programs_on(interface.index, hook).filter(|_| matters(hook)))
        {
            programs.hash(hasher.get_or_insert_with(FxHasher::default));
        }
    }
    Ok(hasher.map(|hasher| hasher.finish()))
}

fn programs_on(interface: u32, hook: u32) -> Option<impl Hash> {
    let mut ids = [0u32; MOST_PROGRAMS];
    let mut query = Query {
        interface,
        hook,
        ids: output(&mut ids),
        count: MOST_PROGRAMS as u32,
        ..Query::default()
    };
    let arguments = [PROGRAM_QUERY, output(&mut query), size_of::<Query>()];
    // SAFETY: the kernel writes within `query`, and at most `count` ids.
    unsafe { syscall(libc::SYS_bpf, arguments) }.ok()?;
    // A hook's revision starts again once it has been empty.
    (query.count > 0).then_some((interface, hook, query.revision, ids))
}
