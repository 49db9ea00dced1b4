//! A list of descriptors to wait on, some of them borrowed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::SmallVec;

use super::proxy_poll::ProxyPoll;
use super::thread_state::ThreadWaitState;
use super::waiter::{Awaited, LONGEST_FUTEX_WAIT, LONGEST_PROXIED_WAIT, Sleeper};
use crate::epoll::EpollSet;
use crate::epoll::inner::{self, InnerSleep};
use crate::fd::{Direction, Handle};
use crate::ring::local::LocalChannel;
use crate::shm::Doorbell;
use crate::socket::{AnyLink, Link, Prospect, Rings, Socket};
use crate::stats::{self, ProcessCounter};
use crate::sys::Result;
use crate::sys::clock::Moment;
use crate::sys::hook_guard::HookGuard;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::poll::{self, Events, PollFd, READABLE};

struct Borrowed {
    link: Arc<AnyLink>,
    kernel: KernelSocket,
    revision: u64,
    position: usize,
    wanted: Events,
    peeked: usize,
    /// Timestamps show as an error, which must not end the wait of a send or a receive.
    ignored: Events,
}

impl Borrowed {
    #[inline]
    fn events(&self) -> Events {
        self.link.ring_events(self.wanted, self.peeked, self.kernel) & !self.ignored
    }
}

/// Tells the watchdog that a flow's bytes are not neglected, while the thread has yet to run.
struct SleepingReader<'a>(&'a AnyLink);

impl<'a> SleepingReader<'a> {
    fn new(link: &'a AnyLink) -> Self {
        link.sleeping_readers.fetch_add(1, Relaxed);
        Self(link)
    }
}

impl Drop for SleepingReader<'_> {
    fn drop(&mut self) {
        self.0.sleeping_readers.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
pub struct WatchList {
    /// What the kernel is asked, and has answered.
    entries: SmallVec<[PollFd; 16]>,
    borrowed: SmallVec<[Borrowed; 2]>,
    /// The epoll sets among the entries.
    sets: Vec<Handle<EpollSet>>,
    sets_have_members: bool,
    /// Of the sockets among the entries that may get a link with no call of this thread's.
    prospects: Vec<Arc<Prospect>>,
    /// It serves poll or select, and not a send or a receive.
    pub is_poll: bool,
    /// That of its one descriptor, if that is awaited for input and can be on a futex.
    futex_link: Option<Arc<Link<LocalChannel>>>,
}

impl WatchList {
    /// What a send or a receive waits for.
    #[inline]
    pub fn of_transfer(
        guard: &HookGuard,
        socket: &mut Socket,
        direction: Direction,
        peeked: usize,
    ) -> Self {
        let mut list = Self::default();
        if direction == Direction::Receive
            && (ThreadWaitState::of(guard).budget.expects_short_sleep() || Doorbell::are_scarce())
        {
            list.allow_futex_wait(socket);
        }
        let entry = poll::entry(socket.base().kernel().0, direction.events());
        match socket.base().link() {
            Some(link) => list.add_borrowed(entry, Arc::clone(link), peeked),
            None => list.add(entry),
        }
        if let (true, [only]) = (socket.base().shows_only_stamps(), &mut *list.borrowed) {
            only.ignored = libc::EPOLLERR as Events;
        }
        list.await_borrow(socket.base().prospect());
        list
    }

    /// For a list that will await only this socket's input. Call it before adding that.
    #[inline]
    pub fn allow_futex_wait(&mut self, socket: &mut Socket) {
        if let Socket::Stream(stream) = socket {
            self.futex_link = stream.link_for_futex_wait(LONGEST_FUTEX_WAIT);
        }
    }

    #[inline]
    pub fn add(&mut self, entry: PollFd) {
        self.entries.push(entry);
    }

    #[inline]
    pub fn await_borrow(&mut self, prospect: Option<Arc<Prospect>>) {
        if let Some(prospect) = prospect {
            self.prospects.push(prospect);
        }
    }

    /// Makes the kernel's answer for `set`, which is among the entries, hold for its members too.
    pub fn watch_set(&mut self, set: Handle<EpollSet>) {
        self.sets.push(set);
    }

    /// Whether the kernel alone could serve it. A set may get members during the wait.
    #[inline]
    pub fn is_for_kernel(&self) -> bool {
        self.borrowed.is_empty() && self.sets.is_empty() && self.prospects.is_empty()
    }

    /// Says whether the kernel has news of them.
    #[inline]
    fn look_at_sets(&mut self) -> bool {
        !self.sets.is_empty() && {
            let look = inner::look(&self.sets);
            self.sets_have_members = look.has_members;
            look.has_news
        }
    }

    /// Call it with the socket locked. `peeked` bytes do not make it readable.
    #[inline]
    pub fn add_borrowed(&mut self, entry: PollFd, link: Arc<AnyLink>, peeked: usize) {
        let wanted = Events::from(entry.events as u16);
        let position = self.entries.len();
        self.add(poll::entry(entry.fd, link.kernel_share(wanted)));
        self.borrowed.push(Borrowed {
            kernel: KernelSocket(entry.fd),
            revision: link.revision(),
            link,
            position,
            wanted,
            peeked,
            ignored: 0,
        });
    }

    /// Polls the NICs that the borrowed descriptors receive from.
    #[inline]
    pub fn gather(&self) {
        for borrowed in &self.borrowed {
            borrowed.link.channel.gather();
        }
    }

    /// The kernel's last answers, with what holds on the rings now. Gives `None` if a socket has
    /// changed since it was added, which makes them worthless.
    #[inline]
    pub fn results(&mut self) -> Option<&[PollFd]> {
        for borrowed in &self.borrowed {
            let (entry, channel) = (&mut self.entries[borrowed.position], &borrowed.link.channel);
            entry.revents |= borrowed.events() as i16;
            if borrowed.wanted & !(entry.revents as Events) & READABLE != 0 && channel.is_recalled()
            {
                entry.revents |= KernelSocket(entry.fd).events(entry.events as Events) as i16;
            }
            if borrowed.link.revision() != borrowed.revision {
                return None;
            }
        }
        Some(&self.entries)
    }

    fn pass_on_kernel_events(&self) {
        for borrowed in &self.borrowed {
            (borrowed.link).note_kernel_events(self.entries[borrowed.position].revents as Events);
        }
    }
}

impl Awaited for WatchList {
    #[inline]
    fn is_poll(&self) -> bool {
        self.is_poll
    }

    #[inline]
    fn is_worth_spinning(&self) -> bool {
        !self.borrowed.is_empty() || self.sets_have_members
    }

    #[inline]
    fn poll_once(&mut self) -> bool {
        self.borrowed.iter().any(|borrowed| {
            borrowed.link.channel.gather();
            borrowed.events() != 0 || borrowed.link.revision() != borrowed.revision
        }) || self.look_at_sets()
            || self.prospects.iter().any(|it| it.has_come())
    }

    #[inline]
    fn ask_kernel(&mut self) -> Result<bool> {
        self.look_at_sets();
        let any = poll::check(&mut self.entries)? > 0;
        if any {
            self.pass_on_kernel_events();
        }
        Ok(any)
    }

    #[inline]
    fn futex_wait(&mut self, guard: &HookGuard, limit: Duration) -> Result<bool> {
        let Some(link) = self.futex_link.take() else {
            return Ok(false);
        };
        match link.channel.prepare_futex_wait() {
            None => Ok(false),
            Some(_) if self.poll_once() => Ok(true),
            Some(wait) => {
                stats::count(ProcessCounter::Sleeps, 1);
                stats::count(ProcessCounter::PollSleeps, self.is_poll.into());
                let _reader = SleepingReader::new(&*link);
                if !Doorbell::are_scarce() {
                    return wait.take(guard, LONGEST_FUTEX_WAIT);
                }
                let _proxy = ProxyPoll::new(self.entries[0], link.clone());
                let began = Moment::of_last_tick();
                wait.take(guard, limit.min(LONGEST_PROXIED_WAIT))?;
                // Bytes that went round the ring meanwhile must not be overtaken unnoticed.
                if Moment::of_last_tick() > began + LONGEST_FUTEX_WAIT {
                    self.ask_kernel()?;
                }
                Ok(true)
            }
        }
    }

    fn sleep(&mut self, sleeper: &Sleeper<'_>) -> Result<()> {
        let mut rings = Rings::new();
        let links = self.borrowed.iter().map(|borrowed| &borrowed.link);
        for ring in links.flat_map(|link| link.channel.rings()) {
            if !rings.contains(&ring) {
                rings.push(ring);
            }
        }
        // Whoever wakes us takes the waiter slot first, so the sleeper has to be there by then.
        let mut enrolment = sleeper.enrol(&rings, None);
        for Borrowed { link, wanted, .. } in &self.borrowed {
            link.arm(*wanted, enrolment.slot);
        }
        if let Some(doorbell) = enrolment.doorbell() {
            self.prospects
                .iter()
                .for_each(|it| it.add_sleeper(doorbell));
        }
        let inner = InnerSleep::prepare(&self.sets, &mut enrolment);
        if inner.may_sleep && !self.poll_once() {
            stats::count(ProcessCounter::PollSleeps, self.is_poll.into());
            let readers = self.borrowed.iter().filter(|it| it.wanted & READABLE != 0);
            let _readers: SmallVec<[_; 2]> =
                readers.map(|it| SleepingReader::new(&it.link)).collect();
            enrolment.sleep(&mut self.entries)?;
            self.pass_on_kernel_events();
        }
        Ok(())
    }
}
