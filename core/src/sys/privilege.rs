//! The capabilities that rings take.

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::{Result, seccomp};

/// Whether the calling thread has all of `wanted`. A sandbox may forbid asking.
pub fn has(wanted: CapabilitySet) -> bool {
    !seccomp::is_restricted()
        && capabilities(None).is_ok_and(|held| held.effective.contains(wanted))
}

/// Runs `work` while the calling thread has none in effect.
pub fn without_any<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (usual, effective) = (capabilities(None)?, CapabilitySet::empty());
    set_capabilities(None, CapabilitySets { effective, ..usual })?;
    let outcome = work();
    set_capabilities(None, usual).and(outcome)
}

pub fn is_network_admin() -> bool {
    has(CapabilitySet::NET_ADMIN)
}

pub fn may_send_frames() -> bool {
    has(CapabilitySet::NET_RAW)
}

/// Those of the calling thread's that a NIC ring takes.
pub fn for_rings() -> CapabilitySet {
    use CapabilitySet as Set;
    let held = |wanted: &Set| has(*wanted);
    [Set::NET_ADMIN, Set::NET_RAW, Set::BPF, Set::SYS_ADMIN]
        .into_iter()
        .filter(held)
        .collect()
}

/// Whether the process's first thread may send raw frames. An inline system call can change that.
pub fn may_process_send_frames() -> bool {
    let held = capabilities(Some(rustix::process::getpid()));
    held.is_ok_and(|held| held.effective.contains(CapabilitySet::NET_RAW))
}
