//! Starts the ends of one run as child processes, and collects what the clients measured.

use std::env;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::de::DeserializeOwned;

use super::cable::{NEAR_INTERFACE, NearEnd};
use super::cpus::Cpus;
use super::end::{Idle, Job, Link, Measurement, Role, Server, Timing, floor};
use super::network::Network;
use super::plan::{Case, Column, Extra, Workload};
use super::start_up;
use super::summary::median;
use crate::run;

/// How long an end may outlive its timed part before it counts as hung.
const GRACE_SECONDS: u32 = 120;
/// Long enough to start a client while the others keep the CPUs busy.
const TIME_TO_START_A_CLIENT: Duration = Duration::from_millis(25);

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

    pub fn measure(&self, case: Case, column: Column, duration: Duration) -> Result<Measurement> {
        match case.workload {
            Workload::StartUp => {
                start_up::measure(duration, |command| self.preload(command, column))
            }
            Workload::Order if self.network != Network::Namespace => bail!("it needs root"),
            _ => self.run(case, column, duration)?.finish(),
        }
    }

    /// Runs a workload once, and returns with its flows still open.
    pub fn run(&self, case: Case, column: Column, duration: Duration) -> Result<Run> {
        let memory = (column == Column::Floor).then(floor::create).transpose()?;
        let idle = match self.cpus.are_one() {
            true => Idle::Yield,
            false => Idle::Spin,
        };
        let link = match (&memory, column) {
            (Some(memory), _) => Link::Memory(memory.as_raw_fd(), idle),
            (_, Column::KernelSpinning) => Link::Spinning(idle),
            (_, Column::Sockaccel) if case.workload == Workload::Order => Link::Spinning(idle),
            (_, Column::Warmed) => Link::Warming,
            (_, Column::Unix) => Link::Unix,
            _ => Link::Blocking,
        };
        let limit = duration.as_secs() as u32 + GRACE_SECONDS;
        let start = |role| self.start(Job { case, link, role }, column, limit);
        let _hog = (case.workload == Workload::BesideJob)
            .then(|| start(Role::Hog))
            .transpose()?;

        let pairs = case.workload.pairs();
        let (mut run, mut addresses) = (Run::default(), Vec::new());
        for _ in 0..pairs {
            let mut server = start(Role::Server)?;
            addresses.push(Server {
                pid: server.child.id(),
                port: server.reply()?,
            });
            run.servers.push(server);
        }
        run.cable = (case.workload == Workload::Order)
            .then(NearEnd::raise)
            .transpose()?;
        let timing = Timing {
            earliest_start: SystemTime::now() + TIME_TO_START_A_CLIENT * pairs as u32,
            duration,
        };
        for server in addresses {
            run.clients.push(start(Role::Client(server, timing))?);
        }
        for client in &mut run.clients {
            run.measurements.push(client.reply()?);
        }
        Ok(run)
    }

    fn start(&self, job: Job, column: Column, limit_seconds: u32) -> Result<End> {
        let Cpus { server, client } = self.cpus;
        let cpus = match (job.case.workload, job.role) {
            (Workload::Crowd | Workload::EpollCrowd | Workload::Threads, _) | (_, Role::Hog) => {
                [server, client]
            }
            (
                Workload::OneCore | Workload::LonePeer | Workload::Requests | Workload::Forking,
                _,
            )
            | (_, Role::Server) => [server; 2],
            (_, Role::Client(..)) => [client; 2],
        };
        let (name, column) = match (job.case.workload, job.role) {
            (_, Role::Hog) => ("job", Column::KernelBlocking),
            (Workload::Order, Role::Server) => ("server", Column::KernelBlocking),
            (_, Role::Server) => ("server", column),
            (Workload::LonePeer, _) => ("client", Column::KernelBlocking),
            _ => ("client", column),
        };
        let mut command = Command::new(env::current_exe()?);
        command.args(["bench", name]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.env(Job::VARIABLE, serde_json::to_string(&job)?);
        self.preload(&mut command, column);
        if job.case.workload == Workload::Order {
            command.envs([("ACCEL_PROFILE", "latency"), ("ACCEL_XDP", NEAR_INTERFACE)]);
        }
        confine(&mut command, cpus, limit_seconds);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start the {name}"))?;
        Ok(End { name, child })
    }

    fn preload(&self, command: &mut Command, column: Column) {
        match column {
            Column::Sockaccel | Column::Warmed => command.env("LD_PRELOAD", &self.library),
            _ => command.env_remove("LD_PRELOAD"),
        };
        if let Some(dir) = &self.stats_dir {
            command.env("ACCEL_STATS_DIR", dir);
        }
    }
}

/// Pins the child to CPUs, and ends it with us or at its time limit.
fn confine(command: &mut Command, allowed: [usize; 2], limit_seconds: u32) {
    let parent = getpid();
    let mut cpus = CpuSet::new();
    allowed.into_iter().for_each(|cpu| cpus.set(cpu));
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

/// Live ends that have done their work.
#[derive(Default)]
pub struct Run {
    servers: Vec<End>,
    clients: Vec<End>,
    measurements: Vec<Measurement>,
    cable: Option<NearEnd>,
}

impl Run {
    pub fn pids(&self) -> Vec<u32> {
        (self.servers.iter().chain(&self.clients))
            .map(|end| end.child.id())
            .collect()
    }

    /// Lets the ends go. The measurement counts only if they end well.
    pub fn finish(mut self) -> Result<Measurement> {
        (self.clients.iter_mut().chain(&mut self.servers)).try_for_each(End::wait)?;
        let all = &self.measurements;
        if let [only] = &all[..] {
            return Ok(only.clone());
        }
        // Each client has counted the segments of all.
        let segments = median(all.iter().filter_map(|one| one.segments_per_message));
        Ok(Measurement {
            value: all.iter().map(|one| one.value).sum(),
            p99: Some(median(all.iter().filter_map(|one| one.p99))),
            segments_per_message: Some(segments / all.len() as f64),
            extras: [(
                Extra::CpuPerMessage,
                median(all.iter().map(|one| one.extras[&Extra::CpuPerMessage])),
            )]
            .into(),
        })
    }
}

struct End {
    name: &'static str,
    child: Child,
}

impl End {
    /// The one line that the end prints.
    fn reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        let stdout = (self.child.stdout.take()).context("the end has replied already")?;
        let mut line = String::new();
        if BufReader::new(stdout).read_line(&mut line)? == 0 {
            self.wait()?;
            bail!("the {} ended without a reply", self.name);
        }
        Ok(serde_json::from_str(&line)?)
    }

    /// Closes the end's standard input, which tells a client to hang up.
    fn wait(&mut self) -> Result<()> {
        let (name, status) = (self.name, self.child.wait()?);
        ensure!(status.signal() != Some(libc::SIGALRM), "the {name} hung");
        ensure!(status.success(), "the {name} failed ({status})");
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
