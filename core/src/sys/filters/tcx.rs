//! The BPF programs on each interface's tcx hooks. They come and go with no notice, so they are
//! listed and compared.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use crate::sys::network::{self, InterfaceKind};
use crate::sys::raw::{output, syscall};
use crate::sys::{Result, netlink, seccomp};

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

/// Each is an interface's index and a direction.
pub struct Hooks(Vec<(u32, u32)>);

impl Hooks {
    /// The way in is left out on veth and IPoIB: the model NIC takes its frames there, with a program
    /// that only CAP_SYS_ADMIN could tell from a rule.
    pub fn list() -> Result<Self> {
        netlink::provide(None);
        let mut hooks = Vec::new();
        for interface in network::interfaces()? {
            hooks.push((interface.index, EGRESS));
            if !matches!(
                interface.kind,
                InterfaceKind::Veth | InterfaceKind::Ipoib(_)
            ) {
                hooks.push((interface.index, INGRESS));
            }
        }
        Ok(Self(hooks))
    }

    /// A digest of every program, or `None` if there is none, or the kernel will not tell.
    pub fn digest(&self) -> Option<u64> {
        let mut hasher = None;
        for &(interface, hook) in self.0.iter().take_while(|_| !seccomp::is_restricted()) {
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
            if unsafe { syscall(libc::SYS_bpf, arguments) }.is_ok() && query.count > 0 {
                // A hook's revision starts again once it has been empty.
                (interface, hook, query.revision, ids)
                    .hash(hasher.get_or_insert_with(FxHasher::default));
            }
        }
        hasher.map(|hasher| hasher.finish())
    }
}
