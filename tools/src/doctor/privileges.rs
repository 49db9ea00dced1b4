//! What stands between this process and a privileged step.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::proc;

use super::check::{Check, Topic, Verdict};

/// After a step that takes `needed` was refused. `otherwise` is the fix if they are all held.
pub fn refused(topic: Topic, needed: CapabilitySet, otherwise: &str) -> Check {
    let mut held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    if held.contains(CapabilitySet::SYS_ADMIN) {
        held |= CapabilitySet::BPF;
    }
    let names = needed.difference(held).iter_names();
    let missing: Vec<_> = names.map(|(name, _)| format!("CAP_{name}")).collect();
    let (finding, fix) = match missing.is_empty() {
        false => (
            format!("this process lacks {}", missing.join(", ")),
            format!(
                "Run as root, or grant that: `AmbientCapabilities={}` under systemd, `--cap-add {}` \
                 in a container. Not with setcap on the program, which turns LD_PRELOAD off. \
                 Or have `accel run` or `accel guardian` lend it, as root with ACCEL_TRUST_UNPRIVILEGED=1.",
                missing.join(" "),
                missing.join(" --cap-add "),
            ),
        ),
        true if !proc::maps_every_user() => (
            "capabilities inside a user namespace do not count for this".into(),
            "Run as root outside the user namespace: a rootless container cannot have it.".into(),
        ),
        true => (
            "it was refused, though this process has the capabilities".into(),
            otherwise.into(),
        ),
    };
    (topic.is(Verdict::No, finding))
        .because(Reason::NoPrivilege)
        .fix(fix)
}

/// In the unit of `ulimit -l`.
pub fn memlock_limit() -> String {
    let limit = getrlimit(Resource::Memlock).current;
    limit.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes / 1024))
}
