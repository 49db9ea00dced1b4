//! Descriptors that the service thread keeps open for its rounds.
//!
//! A new one has the lowest free number for a moment. A program that believes it has one thread
//! counts on getting that number itself.

use std::sync::Mutex;

use rustix::net::{AddressFamily, Protocol};

use super::hook_guard::is_service;
use super::per_process::PerProcess;
use super::private_fd::PrivateFd;
use super::{Result, lock};

static SPARE: PerProcess<Mutex<Vec<(Kind, PrivateFd)>>> = PerProcess::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// `None` is the routing protocol.
    Netlink(Option<Protocol>),
    /// A file in /proc.
    File(&'static str),
    /// Any socket, to ask for its namespace.
    NamespaceSocket,
    /// One with no option set, to ask for the defaults.
    Udp(AddressFamily),
}

/// The service thread's own, or else a new one.
pub fn take(kind: Kind, open: impl FnOnce() -> Result<PrivateFd>) -> Result<PrivateFd> {
    let is_it = |(known, fd): &mut (Kind, PrivateFd)| *known == kind && fd.is_open();
    let kept = is_service().then(|| lock(SPARE.get()).extract_if(.., is_it).next());
    kept.flatten().map_or_else(open, |(_, fd)| Ok(fd))
}

/// Any other thread closes it.
pub fn put_back(kind: Kind, fd: PrivateFd) {
    if is_service() {
        lock(SPARE.get()).push((kind, fd));
    }
}

/// Opens one on the service thread's behalf.
pub fn provide(kind: Kind, open: impl FnOnce() -> Result<PrivateFd>) {
    let is_there = (lock(SPARE.get()).iter()).any(|(known, fd)| *known == kind && fd.is_open());
    if let Some(Ok(fd)) = (!is_there).then(open) {
        lock(SPARE.get()).push((kind, fd));
    }
}

pub fn close_all() {
    let _closed = std::mem::take(&mut *lock(SPARE.get()));
}
