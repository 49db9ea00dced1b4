//! The two ends of talker.py, and captures of them.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};
use sockaccel_tests::{Host, Process, accel, ring_hosts};
use tempfile::TempDir;

const TALKER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/suites/capture/talker.py");

pub struct Stage {
    pub client: Process,
    /// On a NIC ring, `client` is a script that runs both.
    _server: Option<Process>,
    pub host: Host,
    _ring_directory: Option<TempDir>,
}

impl Stage {
    pub fn local() -> Self {
        let host = Host::create();
        fs::write(host.path("orders"), "").unwrap();
        let talker = |words: &str| {
            Process::start(
                host.accelerated("python3")
                    .arg(TALKER)
                    .args(words.split(' ')),
            )
        };
        let (server, client) = (talker("serve 127.0.0.1 ::1"), talker("obey"));
        await_output(&server, "ready");
        Self {
            client,
            _server: Some(server),
            host,
            _ring_directory: None,
        }
    }

    /// The server is unaccelerated, at 10.9.0.2 and fd09::2.
    pub fn on_nic(ring: &str) -> Self {
        const SCRIPT: &str = r#"
            nsenter --net="$RING_PEER_NAMESPACE" python3 "$1" serve 10.9.0.2 fd09::2 &
            ACCEL_STATS_DIR=$PWD/stats ACCEL_BORROW_BULK=1 exec "$0" run python3 "$1" obey"#;
        let (host, directory) = (Host::create(), TempDir::new().unwrap());
        fs::write(host.path("orders"), "").unwrap();
        let mut command = ring_hosts(ring, &directory);
        command.args(["sh", "-c", SCRIPT]).arg(accel()).arg(TALKER);
        let client = Process::start(command.current_dir(host.path("")));
        await_output(&client, "ready");
        Self {
            client,
            _server: None,
            host,
            _ring_directory: Some(directory),
        }
    }

    /// Has the client carry out these, which are parted by commas.
    pub fn order(&self, orders: &str) {
        let done = || self.client.output().stdout.matches("done").count();
        for order in orders.split(", ") {
            let before = done();
            self.give(order);
            (self.client).await_state(order, || (done() > before).then_some(()));
        }
    }

    /// The same for one order, with no wait.
    pub fn give(&self, order: &str) {
        let file = File::options().append(true).open(self.host.path("orders"));
        (file.unwrap().write_all(format!("{order}\n").as_bytes())).unwrap();
    }

    /// Takes the messages that the client has `sent` or `received` since the last call.
    pub fn take_log(&self, name: &str, fd: u32) -> Vec<String> {
        let path = self.host.path(&format!("{name}.{fd}"));
        let text = fs::read_to_string(&path).unwrap();
        fs::remove_file(path).unwrap();
        text.lines().map(String::from).collect()
    }

    /// The same for both directions, each in one piece.
    pub fn take_streams(&self, fd: u32) -> [String; 2] {
        ["sent", "received"].map(|name| self.take_log(name, fd).concat())
    }

    /// Runs a shell command, in which `$0` is accel and `$1` the client's pid.
    pub fn shell(&self, script: &str) -> Process {
        let (mut shell, pid) = (self.host.plain("bash"), self.client.id().to_string());
        shell.args(["-o", "pipefail", "-c", script]);
        Process::start(shell.arg(accel()).arg(pid))
    }

    /// What a shell command prints as it fails with status 1.
    pub fn refusal(&self, script: &str) -> String {
        let output = self.shell(&format!("{script}; test $? = 1")).finish();
        output.stdout + &output.stderr
    }

    /// Starts `accel capture`, and waits until it will miss nothing.
    pub fn capture(&self, arguments: &str, processes: usize) -> Process {
        let capture = self.shell(&format!("exec \"$0\" capture {arguments}"));
        capture.await_state("start", || {
            let said = capture.output().stderr;
            (said.matches("capturing").count() == processes).then_some(())
        });
        capture
    }

    pub fn tshark(&self, arguments: &str) -> String {
        let mut tshark = self.host.plain("tshark");
        // Random bytes would pass for some protocol or other, and be malformed as that.
        tshark.args("-n -d tcp.port==7000,echo -d udp.port==7000,echo".split(' '));
        Process::run(tshark.args(arguments.split(' '))).stdout
    }

    /// The stats file of the client.
    pub fn stats_file(&self) -> Option<PathBuf> {
        let prefix = format!("sockaccel-{}-", self.client.id());
        let mut files = fs::read_dir(self.host.path("stats")).unwrap().flatten();
        let is_it = |name: &str| name.starts_with(&prefix) && name.ends_with(".stats");
        let file = files.find(|file| is_it(&file.file_name().to_string_lossy()));
        file.map(|file| file.path())
    }
}

pub fn await_output(process: &Process, text: &str) {
    process.await_state(text, || {
        let output = process.output();
        (output.stdout + &output.stderr)
            .contains(text)
            .then_some(())
    });
}

pub fn signal(process: &Process, signal: Signal) {
    kill_process(Pid::from_raw(process.id() as i32).unwrap(), signal).unwrap();
}

/// Ends a capture as Ctrl-C does, and gives what it has said.
pub fn interrupt(capture: Process) -> String {
    signal(&capture, Signal::INT);
    capture.finish().stderr
}
