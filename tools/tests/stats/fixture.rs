//! A stats directory, processes that publish in it, and `accel stats` to read it.

use std::env;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::thread;

use serde_json::Value;
use sockaccel_core::stats::format::{self, WORD_BYTES, header, record};
use sockaccel_core::stats::{self, directory};
use tempfile::TempDir;
use zerocopy::IntoBytes;

const PUBLISH_IN: &str = "STATS_TEST_PUBLISH_IN";
const READY: &str = "published";

pub struct StatsDir {
    pub path: PathBuf,
    pub parent: TempDir,
}

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// What a publisher does. It is a copy of the test program that runs the calling test again, so a
/// test makes this first: in the copy, [`Script::new`] never returns.
pub struct Script(());

impl Script {
    /// What `publish` returns stays open until the publisher ends.
    pub fn new<T>(publish: impl FnOnce() -> T) -> Self {
        let Some(dir) = env::var_os(PUBLISH_IN) else {
            return Self(());
        };
        stats::publish_in(dir.into());
        let _open = publish();
        println!("\n{READY}");
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        stats::withdraw();
        process::exit(0)
    }

    pub fn start(&self, dir: &StatsDir) -> Publisher {
        self.start_as(&env::current_exe().unwrap(), dir)
    }

    pub fn start_as(&self, program: &Path, dir: &StatsDir) -> Publisher {
        let child = Command::new(program)
            .args(["--exact", "--nocapture", thread::current().name().unwrap()])
            .env(PUBLISH_IN, &dir.path)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut publisher = Publisher(child.unwrap());
        let mut lines = BufReader::new(publisher.0.stdout.as_mut().unwrap()).lines();
        assert!(
            lines.any(|line| line.unwrap() == READY),
            "it did not publish"
        );
        publisher
    }
}

/// Dropping it kills the process with SIGKILL.
pub struct Publisher(Child);

impl Publisher {
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn exit(mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl StatsDir {
    /// The directory does not exist yet.
    pub fn new() -> Self {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("stats");
        Self { path, parent }
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.path).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// Where a stats file of `pid` could be.
    pub fn path_for(&self, pid: u32) -> PathBuf {
        fs::create_dir_all(&self.path).unwrap();
        self.path
            .join(directory::FileId { pid, nonce: 0 }.stats_name())
    }

    /// Makes a file that counts as a live process's for as long as the result is kept.
    pub fn plant(
        &self,
        pid: u32,
        contents: &(impl IntoBytes + zerocopy::Immutable + ?Sized),
    ) -> File {
        let path = self.path_for(pid);
        fs::write(&path, contents.as_bytes()).unwrap();
        let file = File::open(path).unwrap();
        file.lock().unwrap();
        file
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_accel"));
        command.arg("stats").env("ACCEL_STATS_DIR", &self.path);
        command
    }

    /// With no terminal, the view is 80 columns wide.
    pub fn run(&self, args: &[&str]) -> Printed {
        let output = self.command().args(args).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Printed {
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    pub fn only_process(&self) -> Value {
        let printed = self.run(&["--json"]);
        assert_eq!(printed.stderr, "");
        let [process] = printed.processes().try_into().unwrap();
        process
    }
}

impl Printed {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    pub fn processes(&self) -> Vec<Value> {
        self.json()["processes"].as_array().unwrap().clone()
    }

    pub fn pids(&self) -> Vec<u32> {
        let pid = |process: &Value| process["pid"].as_u64().unwrap() as u32;
        self.processes().iter().map(pid).collect()
    }
}

/// A sound file with room for `records` records of `record_words` each.
pub fn blank_file(pid: u32, records: usize, record_words: usize) -> Vec<u64> {
    let mut words = vec![0; header::WORDS + records * record_words];
    words[header::MAGIC] = format::MAGIC;
    words[header::VERSION] = format::VERSION;
    words[header::HEADER_BYTES] = (header::WORDS * WORD_BYTES) as u64;
    words[header::RECORD_BYTES] = (record_words * WORD_BYTES) as u64;
    words[header::FILE_BYTES] = (words.len() * WORD_BYTES) as u64;
    words[header::PID] = pid.into();
    words[header::PROGRAM.start] = pid.into();
    words
}

/// [`blank_file`] with one free record of today's size.
pub fn sound_file(pid: u32) -> Vec<u64> {
    blank_file(pid, 1, record::WORDS)
}
