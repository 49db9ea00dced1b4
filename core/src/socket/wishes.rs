//! What a program has asked of one socket through libvma's interface or `sockaccel.h`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::config;

/// Each is 0, or a `pthread_t` whose lowest bit says whether its sockets are to be accelerated.
static THREADS: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; _];

pub struct Wishes {
    /// It is borrowed with no evidence, by the service thread, and stays while it is idle.
    pub is_eager: bool,
    /// What the thread that made it had chosen.
    pub is_offloaded: Option<bool>,
    pub callback: Option<Arc<Callback>>,
}

/// A function of the program's that sees each packet first.
pub struct Callback {
    pub function: usize,
    pub context: usize,
    /// How many bytes at the front it has let through, if any. It is locked while the function runs.
    pub approved: Mutex<Option<usize>>,
    /// The `pthread_t` that holds that lock, or 0.
    pub holder: AtomicUsize,
}

impl Wishes {
    /// For a socket that the calling thread makes.
    pub(super) fn new() -> Self {
        let mut choices = THREADS
            .iter()
            .map(|it| it.load(Relaxed))
            .take_while(|&it| it != 0);
        Self {
            is_eager: config::current().is_eager,
            is_offloaded: choices
                .find(|it| it & !1 == crate::sys::thread::handle())
                .map(|it| it & 1 != 0),
            callback: None,
        }
    }

    /// The program has asked for it to be accelerated, unless a rule says otherwise.
    pub fn is_volunteered(&self) -> bool {
        self.is_offloaded == Some(true)
    }

    /// In a forked child, where another thread's lock would never be released.
    pub(super) fn inherit(&mut self) {
        self.callback = self
            .callback
            .as_ref()
            .map(|it| Callback::new(it.function, it.context));
    }
}

impl Callback {
    pub fn new(function: usize, context: usize) -> Arc<Self> {
        let (approved, holder) = Default::default();
        Arc::new(Self {
            function,
            context,
            approved,
            holder,
        })
    }
}

/// Concerns the sockets that `thread` makes from now on. Says whether there was room.
pub fn choose_for_thread(thread: usize, is_offloaded: bool) -> bool {
    let choice = thread & !1 | usize::from(is_offloaded);
    let enter = |known| (known == 0 || known & !1 == thread).then_some(choice);
    (THREADS.iter()).any(|place| place.fetch_update(Relaxed, Relaxed, enter).is_ok())
}
