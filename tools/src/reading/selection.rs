//! Which processes and sockets to show.

use std::ops::RangeInclusive;

use super::snapshot::Process;

#[derive(clap::Args, Default)]
pub struct Selection {
    /// Select this process; may be repeated
    #[arg(short, long = "pid", value_name = "PID")]
    pub pids: Vec<u32>,
    /// Select processes with this file name; may be repeated
    #[arg(short, long = "name", value_name = "NAME")]
    pub names: Vec<String>,
    /// Show only the sockets with these descriptors, as in 3,7-9
    #[arg(short = 's', long = "fd", value_name = "LIST")]
    #[arg(value_delimiter = ',', value_parser = parse_descriptors)]
    pub descriptors: Vec<RangeInclusive<i32>>,
}

pub fn parse_descriptors(text: &str) -> Result<RangeInclusive<i32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a descriptor, or a range such as 7-9"),
    }
}

impl Selection {
    pub fn has_pid(&self, pid: u32) -> bool {
        self.pids.is_empty() || self.pids.contains(&pid)
    }

    pub fn has_name(&self, command: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|name| name == command)
    }

    fn has_descriptor(&self, fd: i32) -> bool {
        self.descriptors.iter().any(|range| range.contains(&fd))
    }

    /// Takes out the sockets that are not selected, with their sinks and memberships.
    pub fn narrow(&self, process: &mut Process) {
        if self.descriptors.is_empty() {
            return;
        }
        (process.sockets).retain(|socket| self.has_descriptor(socket.fd));
        for ring in &mut process.rings {
            ring.steering_rules.retain_mut(|rule| {
                (rule.sinks).retain(|sink| sink.fd.is_some_and(|fd| self.has_descriptor(fd)));
                !rule.sinks.is_empty()
            });
        }
        process.groups.retain_mut(|group| {
            (group.members).retain(|member| self.has_descriptor(member.fd));
            !group.members.is_empty()
        });
    }

    /// A line for each pid and name that `processes` lacks.
    pub fn misses(&self, processes: &[Process]) -> Vec<String> {
        let pids = (self.pids.iter())
            .filter(|&&pid| processes.iter().all(|process| process.pid != pid))
            .map(|pid| format!("no stats for pid {pid}"));
        let names = (self.names.iter())
            .filter(|&name| processes.iter().all(|process| process.command != *name))
            .map(|name| format!("no stats for a process named {name:?}"));
        pids.chain(names).collect()
    }
}
