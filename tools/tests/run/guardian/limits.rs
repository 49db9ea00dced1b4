//! How much of a guardian one user can take.

use std::os::unix::process::CommandExt;

use rustix::process::{Resource, Rlimit, setrlimit};
use sockaccel_core::guardian::message::Order;
use sockaccel_core::stats::Reason;

use super::channel::Channel;
use super::flow::Flow;
use super::hosts::{NOBODY, as_user, eventually, unguarded};
use super::service::Service;

const DESCRIPTORS: usize = 384;
const PROCESSES_EACH: usize = DESCRIPTORS / 16 / 4;
const SOCKETS_EACH: usize = DESCRIPTORS / 4 / 4;

fn small_service() -> Service {
    let (mut command, most) = (Service::command(), Some(DESCRIPTORS as u64));
    let limit = Rlimit {
        current: most,
        maximum: most,
    };
    // SAFETY: the call is async-signal-safe.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    Service::start(&mut command)
}

fn admitted(user: u32) -> Option<Channel> {
    let channel = as_user(user, Channel::connect).unwrap();
    channel.welcome().map(|_| channel)
}

#[test]
fn a_user_with_too_many_processes_keeps_no_other_out() {
    unguarded(|| {
        let _service = small_service();
        let mut channels = Vec::from_iter((0..=PROCESSES_EACH).map_while(|_| admitted(NOBODY)));
        assert_eq!(channels.len(), PROCESSES_EACH);
        assert!(admitted(NOBODY - 1).is_some() && admitted(0).is_some());
        channels.pop();
        eventually(|| admitted(NOBODY).is_some());
    });
}

#[test]
fn a_users_sockets_are_counted_over_all_its_processes() {
    unguarded(|| {
        let _service = small_service();
        let [first, second, strangers] =
            [NOBODY, NOBODY, NOBODY - 1].map(|user| admitted(user).unwrap());
        let flows = Vec::from_iter((0..SOCKETS_EACH).map(|_| Flow::plain()));
        flows.iter().for_each(|flow| first.enrol(flow).unwrap());
        let extra = Flow::plain();
        assert_eq!(second.enrol(&extra), Err(Reason::OutOfResources.into()));
        assert_eq!(strangers.enrol(&Flow::plain()), Ok(()));
        first.ask(Order::Release, &flows[0], &[]).unwrap();
        assert_eq!(second.enrol(&extra), Ok(()));
    });
}
