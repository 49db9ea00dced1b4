//! The guardian's second process. It watches the host's rules, and trusts nothing that it is sent.
//!
//! Each process is served by a thread of its own, so whatever one of them makes slow delays no other.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::net::Shutdown;
use rustix::thread::{CapabilitySet, Uid};
use sockaccel_core::guardian::door;
use sockaccel_core::host;
use sockaccel_core::sys::filters::Watcher;
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::{Errno, Result, poll, privilege};

use super::alarm::Alarm;
use super::grant::is_here;
use super::handoff::Handoff;
use super::introducer::Introducer;
use super::reset_peer;
use super::session::Session;
use super::shared::Shared;

/// A real uid that nobody else has.
const INTRODUCER_UID: u32 = u32::MAX - 2;
const STACK_BYTES: usize = 256 << 10;
/// How often iptables-legacy is read.
const POLL_MILLISECONDS: i32 = 50;
/// Whoever has killed the front may be about to kill us, and must not find sockets half rebuilt.
/// It is within the time that a change of the rules may take.
const PAUSE_AFTER_FRONT_DEATH: Duration = Duration::from_millis(50);

/// Tells every thread to end, however the main one does.
struct Leaving<'a>(&'a Shared);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.announce(|news| news.is_leaving = true);
    }
}

fn look(watcher: &mut Option<Watcher>, shared: &Shared) {
    match watcher.as_mut().map_or(Ok(false), Watcher::look) {
        Ok(false) => return,
        Ok(true) => {}
        Err(_) => *watcher = None,
    }
    shared.examiner.lock().start_over();
    shared.announce(|news| {
        (news.rules.generation, news.rules.sight) =
            (news.rules.generation + 1, host::sight_of(watcher.as_ref()));
    });
}

/// After a failure callers are refused, so that their reason is true.
fn introduce(shared: &Shared, listener: &OwnedFd) {
    // Descriptors in an unread answer count against the sender's user, in every program's limit.
    let own_user = Uid::from_raw(INTRODUCER_UID);
    let served = (rustix::thread::set_thread_res_uid(own_user, None, None))
        .and_then(|()| super::shed_privileges(CapabilitySet::SYS_ADMIN))
        .and_then(|()| Introducer::new(shared)?.serve(listener.as_fd()));
    if let Err(error) = served {
        eprintln!(
            "accel: containers are not introduced, which takes CAP_SYS_ADMIN, CAP_BPF and CAP_SETUID: {error}"
        );
        let _ = rustix::net::shutdown(listener, Shutdown::Both);
    }
}

/// Serves what `front` hands over. Once that has ended, it stays until every process has taken its
/// sockets back or died, and their peers have been told.
pub fn serve(front: BorrowedFd<'_>) -> Result<()> {
    if !door::is_packet_socket(KernelSocket(front.as_raw_fd())) {
        return Err(Errno::NOTSOCK);
    }
    let mut watcher =
        (privilege::is_network_admin().then(|| Watcher::open(&[]))).and_then(Result::ok);
    let shared = &Shared::new(host::sight_of(watcher.as_ref()));
    thread::scope(|scope| {
        let spawn = || thread::Builder::new().stack_size(STACK_BYTES);
        let (resets, announced) = mpsc::sync_channel(reset_peer::BACKLOG);
        // Each thread has capabilities of its own, and hands them down.
        let mut first = Some(Handoff::next(front));
        if let Some(Some((_, Some(listener)))) =
            first.take_if(|it| matches!(it, Some((Handoff::Introductions, _))))
        {
            (spawn()
                .name("introducer".into())
                .spawn_scoped(scope, move || introduce(shared, &listener)))
            .map_err(|_| Errno::AGAIN)?;
        }
        let _leaving = Leaving(shared);
        super::shed_privileges(CapabilitySet::empty())?;
        (spawn().spawn_scoped(scope, || reset_peer::deliver(announced)))
            .map_err(|_| Errno::AGAIN)?;
        let note_end = move || _ = Handoff::Ended.deliver(front, &[]);
        loop {
            let watched = [front.as_raw_fd()]
                .into_iter()
                .chain(watcher.iter().flat_map(Watcher::descriptors));
            let mut entries = Vec::from_iter(watched.map(|fd| poll::entry(fd, poll::READABLE)));
            let limit = if first.is_some() {
                0
            } else {
                POLL_MILLISECONDS
            };
            // SAFETY: the kernel writes within `entries`.
            unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, limit) };
            look(&mut watcher, shared);
            let close_idle_taps = shared.examiner.lock().close_taps(true);
            close_idle_taps();
            let next = || (entries[0].revents != 0).then(|| Handoff::next(front));
            let (grant, channel) = match first.take().or_else(next) {
                Some(Some((Handoff::Channel(grant), channel))) => (grant, channel),
                Some(Some((Handoff::Departing, _))) => break,
                Some(None) => {
                    thread::sleep(PAUSE_AFTER_FRONT_DEATH);
                    break;
                }
                _ => continue,
            };
            let _alarm = Alarm::start();
            let admit = |channel: OwnedFd| {
                let socket = KernelSocket(channel.as_raw_fd());
                let (_, user) = socket.peer_credentials().ok()?;
                let place = shared
                    .processes
                    .take(user)
                    .filter(|_| door::is_packet_socket(socket) && is_here(socket))?;
                let session = Session::new(shared, grant, user, front, resets.clone());
                let serve = move || {
                    session.serve(channel.as_fd());
                    drop((place, channel));
                    note_end();
                };
                spawn().spawn_scoped(scope, serve).ok()
            };
            // The channel has closed, and its process does without us.
            if channel.and_then(admit).is_none() {
                note_end();
            }
        }
        Ok(())
    })
}
