//! The guardian's own process. It trusts nothing that it is sent.
//!
//! Each of the program's processes is served by a thread of its own, so whatever one of them makes
//! slow, such as the close of a lingering socket, delays no other.

mod quota;
mod reset_peer;
mod rings;
mod session;
mod sockets;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::mpsc;
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, getrlimit};

use quota::Quota;
use session::Session;
use sockaccel_core::guardian::door;
use sockaccel_core::guardian::message::{self, Attached, HELLO};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::{Errno, Result};

const MOST_PROCESSES: usize = 1024;
const MOST_SOCKETS: usize = 65_536;
const STACK_BYTES: usize = 256 << 10;

/// Serves the program behind `door` until all its processes have ended and their peers been told.
/// Rings are opened only on the named `interfaces`.
pub fn serve(door: BorrowedFd<'_>, interfaces: &[String]) -> Result<()> {
    if !door::is_packet_socket(KernelSocket(door.as_raw_fd())) {
        return Err(Errno::NOTSOCK);
    }
    // The rest are kept for rings, and for telling peers.
    let descriptors = (getrlimit(Resource::Nofile).current).map_or(usize::MAX, |all| all as usize);
    let processes = Quota::new(MOST_PROCESSES.min(descriptors / 8));
    let sockets = Quota::new(MOST_SOCKETS.min(descriptors / 2));

    thread::scope(|scope| {
        let spawn = || thread::Builder::new().stack_size(STACK_BYTES);
        let (resets, announced) = mpsc::sync_channel(reset_peer::BACKLOG);
        let deliver = || reset_peer::deliver(announced);
        (spawn().spawn_scoped(scope, deliver)).map_err(|_| Errno::AGAIN)?;

        let mut hello = [0; HELLO.len()];
        while let Some((len, mut attached)) = next_message(door, &mut hello) {
            let is_hello = hello.get(..len) == Some(HELLO) && attached.len() == 1;
            let Some(place) = processes.take() else {
                continue;
            };
            let (sockets, resets) = (&sockets, resets.clone());
            // Without a thread the channel closes, and its process does without us.
            let _ = spawn().spawn_scoped(scope, move || {
                let _place = place;
                if let Some(channel) = attached.pop()
                    && is_hello
                    && door::is_packet_socket(KernelSocket(channel.as_raw_fd()))
                {
                    Session::new(interfaces, sockets, resets).serve(channel.as_fd());
                }
            });
        }
        Ok(())
    })
}

/// Waits for a message that is not empty. `None` means that the other end has closed.
fn next_message(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Option<(usize, Attached)> {
    loop {
        let mut entry = [PollFd::new(&socket, PollFlags::IN | PollFlags::RDHUP)];
        let _ = rustix::event::poll(&mut entry, None);
        let has_closed = entry[0].revents().contains(PollFlags::RDHUP);
        match message::receive(socket, buffer) {
            Ok((0, _)) | Err(Errno::AGAIN) if has_closed => return None,
            // ECONNRESET only says that a reply was left unread. Requests may still wait.
            Ok((0, _)) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET | Errno::NOMEM) => {}
            received => return received.ok(),
        }
    }
}
