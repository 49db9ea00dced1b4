//! Starts the two ends of one run as child processes, and collects what the client measured.

use std::env;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::de::DeserializeOwned;

use super::cpus::Cpus;
use super::end::{Idle, Job, Link, Measurement, Role, floor};
use super::network::Network;
use super::plan::{Column, Workload};
use crate::run;

/// How long an end may outlive its timed part before it counts as hung.
const GRACE_SECONDS: u32 = 30;

/// What all the runs of one benchmark have in common.
pub struct Testbed {
    pub network: Network,
    pub cpus: Cpus,
    /// Replaces the user's ACCEL_STATS_DIR.
    pub stats_dir: Option<PathBuf>,
    library: PathBuf,
}

impl Testbed {
    /// Also moves this process to the benchmark's network.
    pub fn enter(one_cpu: bool) -> Result<Self> {
        Ok(Self {
            library: run::library_path()?,
            cpus: Cpus::choose(one_cpu)?,
            network: Network::enter()?,
            stats_dir: None,
        })
    }

    pub fn describe(&self) -> String {
        format!("{}\n{}", self.network.describe(), self.cpus.describe())
    }

    /// Runs a workload once, and returns with its flow still open.
    pub fn run(&self, workload: Workload, column: Column, duration: Duration) -> Result<Pair> {
        let memory = (column == Column::Floor).then(floor::create).transpose()?;
        let idle = if self.cpus.are_one() {
            Idle::Yield
        } else {
            Idle::Spin
        };
        let link = match &memory {
            Some(memory) => Link::Memory(memory.as_raw_fd(), idle),
            None if column == Column::KernelSpinning => Link::SpinningTcp(idle),
            None => Link::BlockingTcp,
        };
        let job = |role| Job {
            workload,
            link,
            role,
        };
        let limit = duration.as_secs() as u32 + GRACE_SECONDS;

        let mut server = self.start(job(Role::Server), column, limit)?;
        let port = server.reply()?;
        let mut client = self.start(job(Role::Client { port, duration }), column, limit)?;
        let measurement = client.reply()?;
        Ok(Pair {
            server,
            client,
            measurement,
        })
    }

    fn start(&self, job: Job, column: Column, limit_seconds: u32) -> Result<End> {
        let (name, cpu) = match job.role {
            Role::Server => ("server", self.cpus.server),
            Role::Client { .. } => ("client", self.cpus.client),
        };
        let mut command = Command::new(env::current_exe()?);
        command
            .args(["bench", name])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        command.env(Job::VARIABLE, serde_json::to_string(&job)?);
        match column {
            Column::Sockaccel => command.env("LD_PRELOAD", &self.library),
            _ => command.env_remove("LD_PRELOAD"),
        };
        if let Some(dir) = &self.stats_dir {
            command.env("ACCEL_STATS_DIR", dir);
        }
        confine(&mut command, cpu, limit_seconds);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start the {name}"))?;
        Ok(End { name, child })
    }
}

/// Pins the child to a CPU, and ends it with us or at its time limit.
fn confine(command: &mut Command, cpu: usize, limit_seconds: u32) {
    let parent = getpid();
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(parent) {
                return Err(Errno::SRCH.into());
            }
            libc::alarm(limit_seconds);
            Ok(sched_setaffinity(None, &cpus)?)
        })
    };
}

/// Two live ends that have done their work.
pub struct Pair {
    server: End,
    client: End,
    measurement: Measurement,
}

impl Pair {
    pub fn pids(&self) -> [u32; 2] {
        [self.server.child.id(), self.client.child.id()]
    }

    /// Lets both ends go. The measurement counts only if they end well.
    pub fn finish(mut self) -> Result<Measurement> {
        self.client.wait()?;
        self.server.wait()?;
        Ok(self.measurement)
    }
}

struct End {
    name: &'static str,
    child: Child,
}

impl End {
    /// The one line that the end prints.
    fn reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        let stdout = self
            .child
            .stdout
            .take()
            .context("the end has replied already")?;
        let mut line = String::new();
        if BufReader::new(stdout).read_line(&mut line)? == 0 {
            self.wait()?;
            bail!("the {} ended without a reply", self.name);
        }
        Ok(serde_json::from_str(&line)?)
    }

    /// Closes the end's standard input, which tells a client to hang up.
    fn wait(&mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(
            status.signal() != Some(libc::SIGALRM),
            "the {} hung",
            self.name
        );
        ensure!(status.success(), "the {} failed ({status})", self.name);
        Ok(())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // Neither does anything once the child has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
