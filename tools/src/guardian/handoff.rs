//! What the front and the steward say to each other, and how anyone's message is awaited.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};
use sockaccel_core::guardian::message::{self, Attached};
use sockaccel_core::sys::{Errno, Result};

use super::grant::Grant;

/// More than the longest list of interfaces takes.
pub const LONGEST_GRANT: usize = 8192;

#[derive(Serialize, Deserialize)]
pub enum Handoff {
    /// For the steward, with a process's channel.
    Channel(Grant),
    /// For a service's steward, before any other, with the listener for introductions.
    Introductions,
    /// For the front, with a door.
    Door(Grant),
    /// For the steward: the front ends of its own accord.
    Departing,
    /// The steward is done with a channel.
    Ended,
}

impl Handoff {
    /// Fails with EAGAIN if the other is behind.
    pub fn send(&self, link: BorrowedFd<'_>, attached: &[BorrowedFd<'_>]) -> Result<()> {
        let text = serde_json::to_vec(self).map_err(|_| Errno::INVAL)?;
        message::send(link, [&text, &[]], attached)
    }

    /// Waits for room.
    pub fn deliver(&self, link: BorrowedFd<'_>, attached: &[BorrowedFd<'_>]) -> Result<()> {
        loop {
            match self.send(link, attached) {
                Err(Errno::AGAIN) => {
                    _ = rustix::event::poll(&mut [PollFd::new(&link, PollFlags::OUT)], None)
                }
                sent => return sent,
            }
        }
    }

    /// `None` means that the other has ended. The kernel leaves out a descriptor that has no room.
    pub fn next(link: BorrowedFd<'_>) -> Option<(Self, Option<OwnedFd>)> {
        let mut text = [0; 2 * LONGEST_GRANT];
        let (len, mut attached) = next_message(link, &mut text)?;
        Some((
            serde_json::from_slice(text.get(..len)?).ok()?,
            attached.pop(),
        ))
    }
}

/// Takes a message if there is one that is not empty. It fails once the other end has closed.
pub fn take_message(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
    events: PollFlags,
) -> Result<Option<(usize, Attached)>> {
    match message::receive(socket, buffer) {
        Ok((0, _)) | Err(Errno::AGAIN) if events.contains(PollFlags::RDHUP) => Err(Errno::PIPE),
        // ECONNRESET only says that a reply was left unread. Requests may still wait.
        Ok((0, _)) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET | Errno::NOMEM) => Ok(None),
        received => received.map(Some),
    }
}

pub fn watch<'a>(socket: BorrowedFd<'a>) -> PollFd<'a> {
    PollFd::from_borrowed_fd(socket, PollFlags::IN | PollFlags::RDHUP)
}

fn next_message(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Option<(usize, Attached)> {
    loop {
        let mut entry = [watch(socket)];
        let _ = rustix::event::poll(&mut entry, None);
        if let Some(message) = take_message(socket, buffer, entry[0].revents()).ok()? {
            return Some(message);
        }
    }
}
