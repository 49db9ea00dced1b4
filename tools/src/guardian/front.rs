//! The guardian's first process. It holds the listener and the doors, hands each new channel to the
//! steward, and replaces or continues a steward that has died or been stopped.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, geteuid};
use signal_hook::low_level::pipe;
use sockaccel_core::guardian::message::{self, Failure, HELLO};
use sockaccel_core::guardian::{contact, door, introduction};
use sockaccel_core::sys::{Errno, await_condition, network, privilege};

use super::alarm::Alarm;
use super::grant::Grant;
use super::handoff::{self, Handoff};

const BACKLOG: i32 = 1024;
const MOST_DOORS: usize = 4096;
/// How long running programs are given to take their flows back. The steward stays for stopped ones.
const DEPARTURE_LIMIT: Duration = Duration::from_secs(5);
/// For one that has the shared address to start listening, or to end.
const RIVAL_LIMIT: Duration = Duration::from_millis(500);
/// A listener stays readable while there is no descriptor for its caller.
pub const PAUSE_WHEN_FULL: Duration = Duration::from_millis(100);
const STEWARD_GAP: Duration = Duration::from_millis(100);

struct Steward {
    process: Child,
    link: OwnedFd,
    channels: usize,
}

impl Steward {
    fn start(introductions: Option<&(OwnedFd, PathBuf)>) -> io::Result<Self> {
        let (link, theirs) = door::socket_pair()?;
        if let Some((listener, _)) = introductions {
            Handoff::Introductions.send(link.as_fd(), &[listener.as_fd()])?;
        }
        // An upgrade may have replaced the file.
        let mut command = Command::new("/proc/self/exe");
        let process = command
            .arg0("accel")
            .arg("steward")
            .env_clear()
            .envs(std::env::var_os(super::LIBRARY_PATH).map(|path| (super::LIBRARY_PATH, path)))
            .stdin(theirs)
            .process_group(0)
            .spawn()?;
        Ok(Self {
            process,
            link,
            channels: 0,
        })
    }

    fn continue_if_stopped(&self) {
        let (pid, options) = (
            Pid::from_child(&self.process),
            WaitIdOptions::STOPPED | WaitIdOptions::NOHANG,
        );
        if let Ok(Some(_)) = rustix::process::waitid(WaitId::Pid(pid), options) {
            let _ = rustix::process::kill_process(pid, Signal::CONT);
        }
    }
}

pub struct Front {
    listener: Option<OwnedFd>,
    /// That of a service, which runs until it is told to end.
    path: Option<PathBuf>,
    /// The steward accepts from it. Another service in the directory may have it instead.
    introductions: Option<(OwnedFd, PathBuf)>,
    /// For those who come through the listener.
    grant: Grant,
    doors: Vec<(OwnedFd, Grant)>,
    first_channel: Option<OwnedFd>,
    steward: Option<Steward>,
    next_steward: Instant,
}

fn packet_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags,
        None,
    )?)
}

fn listen(address: &SocketAddrUnix) -> io::Result<OwnedFd> {
    let listener = packet_socket()?;
    rustix::net::bind(&listener, address)?;
    rustix::net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

/// Gives `None` if somebody listens there.
fn listen_at(path: &Path) -> io::Result<Option<OwnedFd>> {
    let address = SocketAddrUnix::new(path)?;
    // EAGAIN means that its backlog is full.
    if let Ok(()) | Err(Errno::AGAIN) = rustix::net::connect(packet_socket()?, &address) {
        return Ok(None);
    }
    let _ = fs::remove_file(path);
    let listener = listen(&address)?;
    // The directory's own mode says who may come.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(Some(listener))
}

/// Sends a program's channel to the guardian that listens, through a door of its own.
fn refer(channel: BorrowedFd<'_>, directory: &Path) -> Result<(), Failure> {
    let (ours, theirs) = door::socket_pair()?;
    Grant::Nothing.add_door(contact::connect(directory)?, theirs.as_fd())?;
    Ok(message::send(ours.as_fd(), [HELLO, &[]], &[channel])?)
}

/// Readable after any of these signals.
fn on_signals(signals: &[i32]) -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    for &signal in signals {
        pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}

impl Front {
    fn new(listener: Option<OwnedFd>) -> Self {
        Self {
            listener,
            path: None,
            introductions: None,
            grant: Grant::Nothing,
            doors: Vec::new(),
            first_channel: None,
            steward: None,
            next_steward: Instant::now(),
        }
    }

    pub fn service(directory: &Path, grant: Grant) -> Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(directory)?;
        let namespace = network::namespace().context("the guardian needs Linux 5.14")?;
        let directory = std::path::absolute(directory)?;
        let (path, other_path) = (
            contact::service_path(&directory, namespace),
            introduction::path(&directory),
        );
        let listener = listen_at(&path)?.context("another guardian listens there")?;
        // The steward of a service that has just been killed listens for a moment longer.
        let mut introductions = Ok(None);
        await_condition(RIVAL_LIMIT, || {
            introductions = listen_at(&other_path);
            !matches!(introductions, Ok(None))
        });
        Ok(Self {
            path: Some(path),
            introductions: introductions?.map(|listener| (listener, other_path)),
            grant,
            ..Self::new(Some(listener))
        })
    }

    /// Programs trust only root's, so another user's serves just its first. So does one without
    /// CAP_NET_ADMIN. The second of two that start at once leaves its program to the first.
    pub fn on_demand(directory: &Path, first_channel: BorrowedFd<'_>) -> Result<Self> {
        let (address, mut listener) = (contact::shared_address(directory)?, None);
        let mut channel = Some(first_channel.try_clone_to_owned()?);
        if geteuid().is_root() && privilege::is_network_admin() {
            await_condition(RIVAL_LIMIT, || {
                listener = listen(&address).ok();
                let referred = listener.is_none().then(|| refer(first_channel, directory));
                channel.take_if(|_| referred == Some(Ok(())));
                // Another user may have taken the name.
                matches!(
                    referred,
                    None | Some(Ok(()) | Err(Failure::Error(Errno::PERM)))
                )
            });
        }
        // Our copy would hide the steward's death from that process.
        rustix::stdio::dup2_stdin(fs::File::open("/dev/null")?)?;
        Ok(Self {
            first_channel: channel,
            ..Self::new(listener)
        })
    }

    pub fn serve(mut self) -> Result<()> {
        let (requests_to_end, mut other_signals) = (
            on_signals(&[libc::SIGTERM, libc::SIGINT])?,
            on_signals(&[libc::SIGCHLD, libc::SIGHUP])?,
        );
        if let Some(channel) = self.first_channel.take() {
            self.hand_over(channel, Grant::Nothing);
        }
        while self.is_needed() {
            if self.introductions.is_some() {
                self.provide_steward();
            }
            // What is absent is stood in for by what ends the loop.
            let absent = requests_to_end.as_fd();
            let (listener, link) = (
                self.listener.as_ref(),
                self.steward.as_ref().map(|it| &it.link),
            );
            let fixed = [
                absent,
                other_signals.as_fd(),
                link.map_or(absent, AsFd::as_fd),
                listener.map_or(absent, AsFd::as_fd),
            ];
            let doors = self.doors.iter().map(|(door, _)| door.as_fd());
            let mut entries = Vec::from_iter(fixed.into_iter().chain(doors).map(handoff::watch));
            let lacks_steward = self.introductions.is_some() && self.steward.is_none();
            let limit = STEWARD_GAP.try_into().ok().filter(|_| lacks_steward);
            let _ = rustix::event::poll(&mut entries, limit.as_ref());
            let _alarm = Alarm::start();
            let events = Vec::from_iter(entries.iter().map(|entry| entry.revents()));
            let [must_end, has_signal, has_handoff, has_caller] =
                [0, 1, 2, 3].map(|index| !events[index].is_empty());
            if must_end {
                break;
            }
            for (index, &events) in events[fixed.len()..]
                .iter()
                .enumerate()
                .rev()
                .filter(|(_, it)| !it.is_empty())
            {
                self.answer_door(index, events);
            }
            if has_signal {
                let _ = other_signals.read(&mut [0; 64]);
                self.steward
                    .as_ref()
                    .inspect(|steward| steward.continue_if_stopped());
            }
            if has_handoff {
                self.hear_steward();
            }
            if has_caller {
                self.accept();
            }
        }
        self.depart();
        Ok(())
    }

    fn is_needed(&self) -> bool {
        self.path.is_some()
            || !self.doors.is_empty()
            || self.steward.as_ref().is_some_and(|it| it.channels > 0)
    }

    fn accept(&mut self) {
        let accept = |listener| rustix::net::accept_with(listener, SocketFlags::CLOEXEC);
        match self.listener.as_ref().map(accept) {
            Some(Ok(channel)) => self.hand_over(channel, self.grant.clone()),
            _ => std::thread::sleep(PAUSE_WHEN_FULL),
        }
    }

    fn answer_door(&mut self, index: usize, events: rustix::event::PollFlags) {
        let ((door, grant), mut hello) = (&self.doors[index], [0; HELLO.len()]);
        match handoff::take_message(door.as_fd(), &mut hello, events) {
            Ok(Some((len, mut attached)))
                if hello.get(..len) == Some(HELLO) && attached.len() == 1 =>
            {
                let grant = if grant.lends() { grant } else { &self.grant }.clone();
                self.hand_over(attached.remove(0), grant);
            }
            Ok(_) => {}
            Err(_) => _ = self.doors.remove(index),
        }
    }

    fn provide_steward(&mut self) {
        if self.steward.is_none() {
            // One that cannot live must not take a core.
            std::thread::sleep(self.next_steward.saturating_duration_since(Instant::now()));
            self.next_steward = Instant::now() + STEWARD_GAP;
            self.steward = Steward::start(self.introductions.as_ref()).ok();
        }
    }

    /// If that fails the channel closes, and its process tries again later.
    fn hand_over(&mut self, channel: OwnedFd, grant: Grant) {
        self.provide_steward();
        if let Some(steward) = &mut self.steward
            && Handoff::Channel(grant)
                .send(steward.link.as_fd(), &[channel.as_fd()])
                .is_ok()
        {
            steward.channels += 1;
        }
    }

    fn hear_steward(&mut self) {
        let Some(steward) = &mut self.steward else {
            return;
        };
        match Handoff::next(steward.link.as_fd()) {
            Some((Handoff::Ended, _)) => steward.channels -= 1,
            Some((Handoff::Door(grant), Some(door))) if self.doors.len() < MOST_DOORS => {
                self.doors.push((door, grant))
            }
            Some(_) => {}
            None => {
                let _ = (steward.process.kill(), steward.process.wait());
                self.steward = None;
            }
        }
    }

    fn depart(self) {
        let _alarm = Alarm::start();
        let paths = self
            .path
            .into_iter()
            .chain(self.introductions.map(|(_, path)| path));
        paths.for_each(|path| _ = fs::remove_file(path));
        drop((self.listener, self.doors));
        if let Some(Steward {
            mut process, link, ..
        }) = self.steward
        {
            let _ = Handoff::Departing.send(link.as_fd(), &[]);
            drop(link);
            await_condition(DEPARTURE_LIMIT, || !matches!(process.try_wait(), Ok(None)));
        }
    }
}
