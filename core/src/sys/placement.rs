//! Keeping our thread off a CPU that the program would never let it have.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

use super::raw::syscall;
use super::seccomp;

/// Whether the calling thread has SCHED_FIFO or SCHED_RR. A sandbox may forbid asking.
pub fn is_real_time() -> bool {
    // SAFETY: it only asks.
    let ask = || unsafe { syscall(libc::SYS_sched_getscheduler, [0]) };
    let policy = (!seccomp::is_restricted()).then(ask).and_then(Result::ok);
    policy.is_some_and(|it| {
        matches!(
            it as i32 & !libc::SCHED_RESET_ON_FORK,
            libc::SCHED_FIFO | libc::SCHED_RR
        )
    })
}

/// Sets of CPUs without the caller's, the best first: what is left of `present`, those that the
/// system keeps for housekeeping, and any. The kernel refuses one that the cgroup rules out.
pub fn elsewhere(present: CpuSet) -> impl Iterator<Item = CpuSet> {
    let mut any = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| any.set(cpu));
    let (of_init, own) = (sched_getaffinity(Some(Pid::INIT)).ok(), sched_getcpu());
    let without_own = move |mut cpus: CpuSet| {
        cpus.unset(own);
        (cpus.count() > 0).then_some(cpus)
    };
    [Some(present), of_init, Some(any)]
        .into_iter()
        .flatten()
        .filter_map(without_own)
}
