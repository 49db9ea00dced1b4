//! Closing a caller's files away from the thread that serves everyone. A file on FUSE can hold its
//! close up for ever, whatever signal comes.

use std::collections::HashMap;
use std::thread::{self, JoinHandle};

use rustix::fs::OFlags;
use sockaccel_core::guardian::message::Attached;
use sockaccel_core::sys::{Errno, Result};

use super::alarm::Alarm;

const MOST_THREADS: usize = 64;

/// By uid, so that a user holds up only its own calls.
#[derive(Default)]
pub struct Closers(HashMap<u32, JoinHandle<()>>);

impl Closers {
    /// Fails while no more files may be received from that user.
    pub fn check_room(&mut self, uid: u32) -> Result<()> {
        self.0.retain(|_, thread| !thread.is_finished());
        let has_room = self.0.len() < MOST_THREADS && !self.0.contains_key(&uid);
        has_room.then_some(()).ok_or(Errno::USERS)
    }

    /// Gives the files back if they are mere paths, which close at once.
    pub fn sift(&mut self, uid: u32, files: Attached) -> Result<Attached> {
        let is_path =
            |file| rustix::fs::fcntl_getfl(file).is_ok_and(|it| it.contains(OFlags::PATH));
        if files.iter().all(is_path) {
            return Ok(files);
        }
        let closer = thread::Builder::new().spawn(move || {
            let _alarm = Alarm::start();
            drop(files);
        });
        self.0.extend(closer.ok().map(|thread| (uid, thread)));
        Err(Errno::PROTO)
    }
}
