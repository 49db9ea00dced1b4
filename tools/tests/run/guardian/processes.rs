//! Finding and signalling the processes of a guardian that a test has started.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::hosts::eventually;

pub const FRONT: &str = "guardian";
pub const STEWARD: &str = "steward";

fn numbers_in(directory: &str) -> impl Iterator<Item = Pid> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// Those with `role` in the network namespace of `process`, which a test has made.
pub fn beside(process: &str, role: &str) -> Vec<Pid> {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let (wanted, start) = (namespace(process).unwrap(), format!("accel\0{role}\0"));
    let is_meant = |process: &Pid| {
        namespace(&process.to_string()).as_ref() == Some(&wanted)
            && fs::read(format!("/proc/{process}/cmdline"))
                .is_ok_and(|line| line.starts_with(start.as_bytes()))
    };
    numbers_in("/proc").filter(is_meant).collect()
}

/// The only one on the test's host. A steward looks like a front until its exec.
#[track_caller]
pub fn the(role: &str) -> Pid {
    let mut found = Vec::new();
    eventually(|| {
        found = beside("self", role);
        found.len() == 1
    });
    found[0]
}

/// The letter that `ps` shows, or `None` once the process has ended.
pub fn state_of(process: Pid) -> Option<char> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let state = status.split_once("State:\t")?.1.chars().next();
    state.filter(|&state| state != 'Z' || !status.contains("Threads:\t1\n"))
}

pub fn kill(process: Pid) {
    kill_process(process, Signal::KILL).unwrap();
    eventually(|| state_of(process).is_none());
}

/// Continues the process when dropped, so that a failed test leaves none behind.
pub struct Stopped(Pid);

pub fn stop(process: Pid) -> Stopped {
    kill_process(process, Signal::STOP).unwrap();
    let (stopped, threads) = (Stopped(process), format!("/proc/{process}/task"));
    eventually(|| numbers_in(&threads).all(|thread| state_of(thread) == Some('T')));
    stopped
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}
