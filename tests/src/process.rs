//! A child that cannot outlive its test.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use tempfile::NamedTempFile;

/// The leader of a new process group. The whole group is killed when this is dropped.
pub struct Process {
    child: Child,
    command: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        // Its own group takes it out of reach of the terminal's interrupt.
        let end_with_test = || {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                Signal::TERM,
            ))?)
        };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(end_with_test) };
        let child = command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(stdout.as_file().try_clone().unwrap())
            .stderr(stderr.as_file().try_clone().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self {
            child,
            command: format!("{command:?}"),
            stdout,
            stderr,
        }
    }

    /// Runs a command that has to succeed.
    pub fn run(command: &mut Command) -> Output {
        Self::start(command).finish()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed so far.
    pub fn output(&self) -> Output {
        let text = |file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned();
        Output {
            stdout: text(&self.stdout),
            stderr: text(&self.stderr),
        }
    }

    /// Waits until `probe` gives a value. The process has to stay alive until then.
    pub fn await_state<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        crate::poll_for(|| {
            let has_ended = self.has_ended();
            let value = probe();
            (value.is_some() || has_ended).then_some(value)
        })
        .flatten()
        .unwrap_or_else(|| self.fail(&format!("did not {what}")))
    }

    /// Waits for it to end, which has to be with success.
    pub fn finish(mut self) -> Output {
        self.await_state("end in time", || self.has_ended().then_some(()));
        let status = self.end_group();
        if !status.success() {
            self.fail(&format!("ended with {status}"));
        }
        self.output()
    }

    fn fail(&self, problem: &str) -> ! {
        let Output { stdout, stderr } = self.output();
        panic!(
            "{}\n{problem}\n--- stderr\n{stderr}--- stdout\n{stdout}",
            self.command
        )
    }

    /// Does not reap it, so that its id stays ours.
    fn has_ended(&self) -> bool {
        self.peek().unwrap()
    }

    fn peek(&self) -> rustix::io::Result<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.child)), options)?;
        Ok(status.is_some())
    }

    fn end_group(&mut self) -> ExitStatus {
        let is_reaped = self.peek().is_err();
        if !is_reaped {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end_group();
    }
}
