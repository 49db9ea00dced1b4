//! Runs a server and a client in one setup, and checks which path their flows took.

use std::process::Command;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use rustix::process::{Pid, Signal, kill_process};
use sockaccel_tests::{Host, Process, TcpCounters, accel};

use crate::PORT;

/// What opening a connection, borrowing its flow and closing it may cost.
const SEGMENTS_PER_CONNECTION: u64 = 200;
const KERNEL_PERCENT: u64 = 2;

/// A reader that waits long for a core makes a flow go back, so accelerated runs have the machine
/// to themselves.
static CORES: RwLock<()> = RwLock::new(());

pub fn take_all_cores() -> RwLockWriteGuard<'static, ()> {
    CORES.write().unwrap_or_else(PoisonError::into_inner)
}

pub fn share_cores() -> RwLockReadGuard<'static, ()> {
    CORES.read().unwrap_or_else(PoisonError::into_inner)
}

pub trait Workload {
    /// The share of messages that may still cost a segment when both ends are preloaded.
    const KERNEL_PERCENT: u64 = KERNEL_PERCENT;

    /// Prepares the server's files, and gives its command line.
    fn server(&self, host: &Host) -> String;
    fn client(&self) -> String;
    /// Checks the results while the server still runs. Returns a count of messages, each of which
    /// costs the kernel at least a segment.
    fn check(&self, host: &Host, client_output: &str) -> u64;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Both,
    ServerOnly,
    ClientOnly,
    Disabled,
    Excluded,
}

/// A command from words that spaces separate.
pub fn command(host: &Host, is_preloaded: bool, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let program = words.next().unwrap();
    let mut command = match is_preloaded {
        true => host.accelerated(program),
        false => host.plain(program),
    };
    command.args(words);
    command
}

impl Setup {
    fn configure(self, mut command: Command) -> Command {
        let rules = format!("use os tcp_server *:{PORT};use os tcp_client *:{PORT}:*:*");
        command.envs(match self {
            Self::Disabled => Some(("ACCEL_ENABLE", "0")),
            Self::Excluded => Some(("ACCEL_RULES", rules.as_str())),
            Self::Both | Self::ServerOnly | Self::ClientOnly => None,
        });
        command
    }

    /// Why its flows stay on the kernel.
    fn reason(self) -> Option<&'static str> {
        match self {
            Self::Both => None,
            Self::ServerOnly | Self::ClientOnly => Some("peer_not_accelerated"),
            Self::Disabled => Some("disabled"),
            Self::Excluded => Some("excluded_by_rule"),
        }
    }
}

pub fn run<W: Workload>(workload: &W, setup: Setup) {
    let _alone = (setup == Setup::Both).then(take_all_cores);
    let _shared = (setup != Setup::Both).then(share_cores);
    let host = Host::create();
    let launch = |is_preloaded, line: String| setup.configure(command(&host, is_preloaded, &line));
    let server = host.serve(&mut launch(
        setup != Setup::ClientOnly,
        workload.server(&host),
    ));
    let client = Process::start(&mut launch(setup != Setup::ServerOnly, workload.client()));
    if let Some(reason) = setup.reason() {
        client.await_state(&format!("show the reason {reason}"), || {
            shows_reason(&host, reason).then_some(())
        });
    }

    let output = client.finish();
    let kernel = host.tcp_counters();
    let messages = workload.check(&host, &output.stdout);
    let complaints = output.stderr + &server.output().stderr;
    assert!(!complaints.contains("sockaccel"), "{complaints}");

    let ring_bytes = (host.stats()).total(|all| all.ring.bytes_sent + all.ring.bytes_received);
    let seen = format!("{messages} messages, {kernel:?}, {ring_bytes} bytes on the server's ring");
    assert!(messages > 0, "{seen}");
    if setup == Setup::Both {
        assert!(ring_bytes > 0, "{seen}");
        expect_few_segments(&host, kernel, messages * W::KERNEL_PERCENT / 100);
    } else {
        assert!(kernel.segments >= messages && ring_bytes == 0, "{seen}");
    }
}

fn expect_few_segments(host: &Host, kernel: TcpCounters, for_messages: u64) {
    let allowed = kernel.connections * SEGMENTS_PER_CONNECTION + for_messages;
    assert!(
        kernel.segments <= allowed,
        "{kernel:?}, but {allowed} segments are allowed\n{}",
        Process::run(host.plain(accel()).arg("stats")).stdout
    );
}

/// Checks that `messages`, each of which would cost the kernel a segment, have bypassed it.
pub fn expect_off_the_kernel(host: &Host, messages: u64) {
    let kernel = host.tcp_counters();
    println!("{messages} messages, {kernel:?}");
    assert!(
        messages >= 2 * kernel.connections * SEGMENTS_PER_CONNECTION,
        "{messages} messages are too few to tell, with {kernel:?}"
    );
    expect_few_segments(host, kernel, messages * KERNEL_PERCENT / 100);
}

/// Starts an accelerated server, and waits until it listens on `port`.
pub fn serve(host: &Host, port: u16, line: &str) -> Process {
    let server = Process::start(&mut command(host, true, line));
    let listeners = format!("ss --no-header --listening --tcp sport = :{port}");
    server.await_state("listen", || {
        let found = Process::run(&mut command(host, false, &listeners)).stdout;
        (!found.is_empty()).then_some(())
    });
    server
}

/// Runs an accelerated client to its end, and gives what it printed.
pub fn client(host: &Host, line: &str) -> String {
    let output = Process::run(&mut command(host, true, line));
    assert!(!output.stderr.contains("sockaccel"), "{}", output.stderr);
    output.stdout
}

pub fn signal(process: &Process, signal: Signal) {
    kill_process(Pid::from_raw(process.id() as i32).unwrap(), signal).unwrap();
}

fn shows_reason(host: &Host, code: &str) -> bool {
    host.stats().sockets().any(|socket| {
        let is_connected = socket.peer.is_some();
        let has_reason = socket.reason.is_some() && socket.reason_code.as_deref() == Some(code);
        is_connected && has_reason && socket.path == "kernel"
    })
}
