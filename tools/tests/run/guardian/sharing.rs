//! Which programs share a guardian that was started on demand.

use std::io::{BufRead, BufReader};
use std::os::fd::{OwnedFd, RawFd};
use std::process::{Child, Command, Stdio};

use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sockaccel_core::guardian::{contact, door};
use sockaccel_core::sys::Errno;

use super::channel::{Channel, copy};
use super::hosts::{DIRECTORY, accel, as_nobody, directory, eventually, unguarded};
use super::processes::{FRONT, STEWARD, beside, state_of, the};

/// A further program under `accel run`, which ends when dropped.
pub struct Program {
    process: Child,
    door: RawFd,
}

impl Program {
    pub fn command() -> Command {
        let script = format!("echo ${}; read line", door::VARIABLE);
        accel(&["run", "--xdp", "near", "sh", "-c", &script])
    }

    pub fn start(command: &mut Command) -> Self {
        let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut process, mut line) = (pipes.spawn().unwrap(), String::new());
        (BufReader::new(process.stdout.take().unwrap()).read_line(&mut line)).unwrap();
        let door = line.split_once(':').unwrap().0.parse().unwrap();
        Self { process, door }
    }

    pub fn door(&self) -> OwnedFd {
        let process = pidfd_open(Pid::from_child(&self.process), PidfdFlags::empty()).unwrap();
        pidfd_getfd(process, self.door, PidfdGetfdFlags::empty()).unwrap()
    }

    fn is_served(&self) -> bool {
        Channel::through(&self.door()).welcome().is_some()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

#[test]
fn two_programs_share_one_which_ends_with_the_last() {
    unguarded(|| {
        let [first, second] = [(); 2].map(|()| Program::start(&mut Program::command()));
        let guardian = [FRONT, STEWARD].map(the);
        drop(first);
        assert!(second.is_served());
        assert_eq!([FRONT, STEWARD].map(the), guardian);
        drop(second);
        eventually(|| guardian.map(state_of) == [None; 2]);
    });
}

#[test]
fn the_second_of_two_that_start_at_once_leaves_its_program_to_the_first() {
    unguarded(|| {
        let program = Program::start(&mut Program::command());
        let (front, [ours, theirs]) = (the(FRONT), contact::pair().unwrap());
        let accel = env!("CARGO_BIN_EXE_accel").as_ref();
        contact::start(accel, &directory(), &[], &theirs).unwrap();
        let channel = Channel::new(copy(&ours));
        drop((ours, theirs));
        assert_eq!(channel.welcome(), Some(false));
        eventually(|| beside("self", FRONT) == [front]);
        drop((program, channel));
    });
}

#[test]
fn a_program_with_another_directory_gets_its_own() {
    unguarded(|| {
        let first = Program::start(&mut Program::command());
        let front = the(FRONT);
        let second = Program::start(Program::command().env(DIRECTORY, directory().join("other")));
        assert_eq!(beside("self", FRONT).len(), 2);
        drop(first);
        eventually(|| state_of(front).is_none());
        assert!(second.is_served());
    });
}

#[test]
fn a_name_that_another_user_holds_is_not_trusted() {
    unguarded(|| {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let squatter = rustix::net::socket_with(family, kind, flags, None).unwrap();
        as_nobody(|| {
            rustix::net::bind(&squatter, &contact::shared_address(&directory()).unwrap()).unwrap();
            rustix::net::listen(&squatter, 8).unwrap();
        });
        assert_eq!(Channel::connect().err(), Some(Errno::PERM));
        assert!(Program::start(&mut Program::command()).is_served());
        // Both have called, and hung up without a word.
        for _ in 0..2 {
            let caller = rustix::net::accept(&squatter).unwrap();
            let heard = rustix::net::recv(caller, &mut [0; 1], RecvFlags::DONTWAIT);
            assert_eq!(heard, Ok((0, 0)));
        }
    });
}

#[test]
fn one_that_the_library_starts_lends_nothing_and_is_shared() {
    unguarded(|| {
        let [ours, theirs] = contact::pair().unwrap();
        contact::start(
            env!("CARGO_BIN_EXE_accel").as_ref(),
            &directory(),
            &[],
            &theirs,
        )
        .unwrap();
        let channel = Channel::new(copy(&ours));
        drop((ours, theirs));
        assert_eq!(channel.welcome(), Some(false));

        let guardian = [FRONT, STEWARD].map(the);
        let program = Program::start(&mut Program::command());
        assert_eq!(beside("self", FRONT), guardian[..1]);
        drop((program, channel));
        eventually(|| guardian.map(state_of) == [None; 2]);
    });
}
