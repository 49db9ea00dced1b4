//! The BPF programs on each interface's tcx hooks. They come and go with no notice, so they are
//! listed and compared.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use super::programs;
use crate::sys::Result;
use crate::sys::network::{self, InterfaceKind};

pub const INGRESS: u32 = 46;
const EGRESS: u32 = 47;

/// A digest of every program, or `None` if there is none, or the kernel will not tell. Each question
/// waits for the machine's RTNL lock. The `named` interfaces may get an XDP ring.
pub fn digest(named: &[String]) -> Result<Option<u64>> {
    let mut hasher = None;
    for interface in network::interfaces()? {
        // Only an XDP ring can take a frame past a veth's way in. Containers come and go with such programs.
        let matters = |hook| match interface.kind {
            InterfaceKind::Veth if hook == INGRESS => {
                named.contains(&interface.name) || network::xdp_program_on(&interface).is_some()
            }
            _ => true,
        };
        for hook in [EGRESS, INGRESS] {
            if let Some(programs) = programs::on(interface.index, hook, 0).filter(|_| matters(hook))
            {
                (interface.index, hook, programs)
                    .hash(hasher.get_or_insert_with(FxHasher::default));
            }
        }
    }
    Ok(hasher.map(|hasher| hasher.finish()))
}
