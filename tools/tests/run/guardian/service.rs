//! `accel guardian --listen`.

use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, kill_process};
use sockaccel_core::guardian::message::Order;
use sockaccel_core::guardian::{NO_PRIVILEGE, contact, introduction};
use sockaccel_core::sys::{Errno, network};

use super::channel::Channel;
use super::flow::Flow;
use super::hosts::{NOBODY, TRUST, accel, as_nobody, directory, eventually, on_peer, unguarded};
use super::processes::{FRONT, STEWARD, beside, state_of, the};
use super::sharing::Program;
use crate::{refusal, set_mode};

/// Killed when dropped, which leaves its socket behind.
pub struct Service(Child);

impl Service {
    pub fn command() -> Command {
        accel(&["guardian", "--listen", directory().to_str().unwrap()])
    }

    pub fn start(command: &mut Command) -> Self {
        // SAFETY: the call is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(_ = libc::umask(0o22))) };
        let service = Self(command.stdout(Stdio::null()).spawn().unwrap());
        eventually(|| Channel::connect().is_ok_and(|channel| channel.welcome().is_some()));
        service
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn path() -> PathBuf {
    contact::service_path(&directory(), network::namespace().unwrap())
}

fn packet_socket() -> std::os::fd::OwnedFd {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap()
}

#[test]
fn it_makes_its_directory_and_socket_and_removes_the_socket_on_sigterm() {
    unguarded(|| {
        assert!(!directory().exists());
        let mut service = Service::start(&mut Service::command());
        let [folder, socket] = [directory(), path()].map(|path| fs::metadata(path).unwrap());
        assert!(socket.file_type().is_socket());
        assert_eq!(
            [folder, socket].map(|it| it.permissions().mode() & 0o777),
            [0o755, 0o666]
        );

        let steward = the(STEWARD);
        kill_process(Pid::from_child(&service.0), Signal::TERM).unwrap();
        eventually(|| service.0.try_wait().unwrap().is_some());
        assert!(service.0.wait().unwrap().success() && !path().exists());
        eventually(|| state_of(steward).is_none());
    });
}

#[test]
fn a_second_is_refused_but_a_stale_socket_is_replaced() {
    unguarded(|| {
        let first = Service::start(&mut Service::command());
        assert!(refusal(&mut Service::command(), 1).ends_with("another guardian listens there"));
        assert_eq!(Channel::connect().unwrap().welcome(), Some(false));

        drop(first);
        assert!(path().exists() && Channel::connect().is_err());
        let _second = Service::start(Service::command().env(TRUST, "1"));
        assert_eq!(Channel::connect().unwrap().welcome(), Some(true));
    });
}

#[test]
fn one_that_is_restarted_at_once_introduces_containers() {
    unguarded(|| {
        let first = Service::start(&mut Service::command());
        let old_steward = the(STEWARD);
        drop(first);
        let _second = Service::start(&mut Service::command());
        eventually(|| matches!(state_of(old_steward), None | Some('Z')));
        let address = SocketAddrUnix::new(introduction::path(&directory())).unwrap();
        rustix::net::connect(packet_socket(), &address).unwrap();
    });
}

#[test]
fn a_listener_with_a_full_backlog_is_not_taken_for_stale() {
    unguarded(|| {
        fs::create_dir(directory()).unwrap();
        let (busy, address) = (packet_socket(), SocketAddrUnix::new(path()).unwrap());
        rustix::net::bind(&busy, &address).unwrap();
        rustix::net::listen(&busy, 0).unwrap();
        eventually(|| rustix::net::connect(packet_socket(), &address) == Err(Errno::AGAIN));
        let mut second = Service(Service::command().spawn().unwrap());
        eventually(|| second.0.try_wait().unwrap().is_some());
        assert_eq!(second.0.wait().unwrap().code(), Some(1));
    });
}

#[test]
fn it_does_not_start_without_the_capability() {
    unguarded(|| {
        let message = refusal(Service::command().uid(NOBODY), 1);
        assert_eq!(message, "accel: the guardian needs CAP_NET_ADMIN");
        assert!(!directory().exists());
    });
}

#[test]
fn a_client_of_another_namespace_is_refused() {
    unguarded(|| {
        let _service = Service::start(Service::command().env(TRUST, "1"));
        let address = SocketAddrUnix::new(path()).unwrap();
        let welcome = |socket| {
            rustix::net::connect(&socket, &address).unwrap();
            Channel::new(socket).welcome()
        };
        assert_eq!(welcome(on_peer(packet_socket)), None);
        assert_eq!(welcome(packet_socket()), Some(true));
    });
}

#[test]
fn with_trust_it_lends_to_whoever_can_reach_its_directory() {
    unguarded(|| {
        let _service = Service::start(Service::command().env(TRUST, "1"));
        let flow = Flow::accepted("0.0.0.0:80", "10.0.0.1");
        as_nobody(|| flow.borrow_and_give_back_twice());
        set_mode(&directory(), 0o700);
        assert!(as_nobody(Channel::connect).is_err());
    });
}

#[test]
fn its_interfaces_can_be_limited() {
    unguarded(|| {
        let flow = Flow::plain();
        for (interfaces, outcome) in [("other", Err(NO_PRIVILEGE.into())), ("", Ok(()))] {
            let settings = [(TRUST, "1"), ("ACCEL_XDP", interfaces)];
            let _service = Service::start(Service::command().envs(settings));
            let channel = Channel::connect().unwrap();
            assert_eq!(channel.welcome(), Some(true));
            assert_eq!(channel.ask(Order::OpenRing, &flow, &[]), outcome);
        }
    });
}

#[test]
fn accel_run_uses_it_and_starts_no_other() {
    unguarded(|| {
        let service = Service::start(&mut Service::command());
        let program = Program::start(Program::command().env(TRUST, "1"));
        assert_eq!(Channel::through(&program.door()).welcome(), Some(true));
        assert_eq!(beside("self", FRONT), [Pid::from_child(&service.0)]);
    });
}
