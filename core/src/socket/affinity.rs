//! Which of an interface's rings a socket uses. Each thread has a **lane**, the same on every
//! interface, and a socket follows the thread that makes its calls.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use crate::config;
use crate::ring::nic;
use crate::sys::per_process::PerProcess;
use crate::sys::{block_cache, lock, thread};

/// Calls in a row by another thread before a socket first follows it, as in libvma.
const FIRST_PATIENCE: u32 = 100;

pub(super) static LANES: PerProcess<Lanes> = PerProcess::new();

/// By number. A lane is free once no socket is in it.
#[derive(Default)]
pub(super) struct Lanes(Mutex<Vec<Weak<Lane>>>);

struct Lane {
    number: u8,
    thread: AtomicUsize,
}

impl Lanes {
    /// The thread's own, or else one that is free.
    fn own(&self, thread: usize, limit: u8) -> Option<Arc<Lane>> {
        let mut lanes = lock(&self.0);
        lanes.resize(limit.into(), Weak::new());
        let mut taken = lanes.iter().filter_map(Weak::upgrade);
        let own = (taken.find(|lane| lane.thread.load(Relaxed) == thread)).or_else(|| {
            let number = lanes.iter().position(|it| it.strong_count() == 0)?;
            let lane = Arc::new(Lane {
                number: number as u8,
                thread: thread.into(),
            });
            lanes[number] = Arc::downgrade(&lane);
            Some(lane)
        });
        own.inspect(|_| block_cache::open())
    }

    fn emptiest(&self) -> Option<Arc<Lane>> {
        let lanes = lock(&self.0);
        lanes.iter().min_by_key(|it| it.strong_count())?.upgrade()
    }
}

pub(super) struct Affinity {
    lane: Arc<Lane>,
    /// The last caller, and its calls in a row from outside its lane.
    caller: (usize, u32),
    /// It doubles, so that a socket which threads take in turns comes to rest.
    patience: u32,
    pub has_moved: bool,
}

impl Affinity {
    pub fn of_caller() -> Option<Box<Self>> {
        let limit = config::current().rings_per_interface;
        (limit > 1 && nic::is_possible()).then_some(())?;
        Self::new(LANES.get(), thread::handle(), limit).map(Box::new)
    }

    fn new(lanes: &Lanes, thread: usize, limit: u8) -> Option<Self> {
        Some(Self {
            lane: lanes.own(thread, limit).or_else(|| lanes.emptiest())?,
            caller: (thread, 0),
            patience: FIRST_PATIENCE,
            has_moved: false,
        })
    }

    pub fn lane(&self) -> u8 {
        self.lane.number
    }

    /// Says whether it is time to [`Self::follow`].
    #[inline]
    pub fn count_call(&mut self, thread: usize) -> bool {
        let is_away = self.lane.thread.load(Relaxed) != thread;
        let before = self.caller.1 * u32::from(self.caller.0 == thread);
        self.caller = (thread, before.saturating_add(1) * u32::from(is_away));
        self.caller.1 >= self.patience
    }

    /// Says whether its lane has changed.
    pub fn follow(&mut self, lanes: &Lanes, limit: u8) -> bool {
        let thread = self.caller.0;
        (self.caller.1, self.patience) = (0, self.patience.saturating_mul(2));
        let own = lanes.own(thread, limit);
        let is_alone = |lane: &Arc<Lane>| Arc::strong_count(lane) == 1;
        if is_alone(&self.lane) && own.as_ref().is_none_or(is_alone) {
            self.lane.thread.store(thread, Relaxed);
            block_cache::open();
            return false;
        }
        (own.map(|own| (self.lane, self.has_moved) = (own, true))).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u8 = 3;

    /// How often the socket moves while `threads` call it in turns of `run` calls.
    fn moves(lanes: &Lanes, socket: &mut Affinity, threads: &[usize], run: usize) -> usize {
        let turns = threads.iter().cycle().take(100);
        let calls = turns.flat_map(|&thread| std::iter::repeat_n(thread, run));
        (calls.filter(|&it| socket.count_call(it) && socket.follow(lanes, LIMIT))).count()
    }

    #[test]
    fn each_thread_has_a_lane_until_there_are_no_more() {
        let lanes = Lanes::default();
        let socket = |thread| Affinity::new(&lanes, thread, LIMIT).unwrap();
        let [a, b, c, d, e] = [1, 1, 2, 3, 4].map(socket);
        assert_eq!([&a, &b, &c, &d, &e].map(Affinity::lane), [0, 0, 1, 2, 1]);
        drop(d);
        assert_eq!(socket(5).lane(), 2);
    }

    #[test]
    fn a_socket_follows_its_caller_and_comes_to_rest() {
        let lanes = Lanes::default();
        let [_stays, mut socket] = [1, 1].map(|it| Affinity::new(&lanes, it, LIMIT).unwrap());
        assert_eq!(moves(&lanes, &mut socket, &[1, 2], 99), 0);
        assert_eq!((moves(&lanes, &mut socket, &[2], 9), socket.lane()), (1, 1));
        // Its lane goes with it, since nothing else is there.
        assert_eq!((moves(&lanes, &mut socket, &[3], 9), socket.lane()), (0, 1));
        assert_eq!(moves(&lanes, &mut socket, &[1, 3], 1000), 2);
    }
}
