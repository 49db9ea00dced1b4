//! A list of descriptors to wait on, some of them borrowed.

use std::sync::Arc;

use smallvec::SmallVec;

use super::waiter::{Awaited, Sleeper};
use crate::ring::local::Lane;
use crate::socket::Link;
use crate::sys::Result;
use crate::sys::poll::{self, Events, PollFd};

struct Borrowed {
    link: Arc<Link>,
    revision: u64,
    position: usize,
    wanted: Events,
    peeked: usize,
}

impl Borrowed {
    #[inline]
    fn events(&self) -> Events {
        self.link.ring_events(self.wanted, self.peeked)
    }
}

#[derive(Default)]
pub(super) struct WatchList {
    /// What the kernel is asked, and has answered.
    entries: SmallVec<[PollFd; 16]>,
    borrowed: SmallVec<[Borrowed; 2]>,
}

impl WatchList {
    #[inline]
    pub fn add(&mut self, entry: PollFd) {
        self.entries.push(entry);
    }

    /// Call it with the socket locked. `peeked` bytes do not make it readable.
    #[inline]
    pub fn add_borrowed(&mut self, entry: PollFd, link: Arc<Link>, peeked: usize) {
        let wanted = Events::from(entry.events as u16);
        let position = self.entries.len();
        self.add(poll::entry(entry.fd, link.kernel_share(wanted)));
        self.borrowed.push(Borrowed {
            revision: link.revision(),
            link,
            position,
            wanted,
            peeked,
        });
    }

    /// The kernel's last answers, with what holds on the rings now.
    #[inline]
    pub fn results(&mut self) -> &[PollFd] {
        for borrowed in &self.borrowed {
            self.entries[borrowed.position].revents |= borrowed.events() as i16;
        }
        &self.entries
    }

    fn pass_on_kernel_events(&self) {
        for borrowed in &self.borrowed {
            (borrowed.link).note_kernel_events(self.entries[borrowed.position].revents as Events);
        }
    }
}

impl Awaited for WatchList {
    #[inline]
    fn is_worth_spinning(&self) -> bool {
        !self.borrowed.is_empty()
    }

    #[inline]
    fn glance(&mut self) -> bool {
        self.borrowed.iter().any(|borrowed| {
            borrowed.link.channel.prefetch();
            borrowed.events() != 0 || borrowed.link.revision() != borrowed.revision
        })
    }

    #[inline]
    fn ask_kernel(&mut self) -> Result<bool> {
        let any = poll::check(&mut self.entries)? > 0;
        if any {
            self.pass_on_kernel_events();
        }
        Ok(any)
    }

    fn sleep(&mut self, sleeper: &Sleeper<'_>) -> Result<()> {
        let bell =
            (sleeper.doorbell.as_ref()).map(|doorbell| (Lane::of(doorbell.number()), doorbell));
        if let Some((lane, doorbell)) = bell {
            // The partner takes the lane first, so the sleeper has to be there by then.
            for Borrowed { link, wanted, .. } in &self.borrowed {
                link.channel.ring().add_sleeper(lane, doorbell);
                link.arm(*wanted, lane);
            }
        }
        let mut slept = Ok(());
        if !self.glance() {
            // A padded list may be as long as poll allows already.
            let len = self.entries.len();
            let spare = self
                .entries
                .iter()
                .position(|entry| entry.fd < 0)
                .unwrap_or(len);
            if spare == len {
                self.add(poll::entry(-1, 0));
            }
            slept = sleeper.sleep(&mut self.entries, spare);
            self.entries.truncate(len);
            self.pass_on_kernel_events();
        }
        if let Some((lane, doorbell)) = bell {
            (self.borrowed.iter())
                .for_each(|borrowed| borrowed.link.channel.ring().remove_sleeper(lane, doorbell));
        }
        slept
    }
}
