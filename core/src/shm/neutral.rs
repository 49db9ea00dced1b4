//! Doorbells for partners in other network namespaces, which cannot reach our abstract names.
//!
//! The guardian hands out sockets of an empty, **neutral** namespace, where the same names are bound again.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, Weak};

use zerocopy::FromBytes;

use super::doorbell::{Bell, Doorbell, ProcessToken, SERVICE, ring_from};
use super::mailbox::DOORBELLS;
use crate::sys::per_process::PerProcess;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, lock, thread};

/// For threads that start after the last pairing.
const SPARE: usize = 2;

/// The newest last. A service that has started anew has another namespace.
static ALL: PerProcess<Mutex<Vec<Weak<NeutralDoorbells>>>> = PerProcess::new();

pub struct NeutralDoorbells {
    pub namespace: u64,
    sender: PrivateFd,
    /// Stands in for the service thread's doorbell, and for any that the stock did not cover.
    relay: Bell,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    bound: Vec<Arc<Bell>>,
    unbound: Vec<PrivateFd>,
}

impl NeutralDoorbells {
    pub fn newest() -> Option<Arc<Self>> {
        let newest = lock(ALL.get()).iter().rev().find_map(Weak::upgrade);
        newest.filter(|it| it.sender.is_open())
    }

    /// Those of the namespace that `sockets` belong to.
    pub fn stocked_with(namespace: u64, mut sockets: Vec<PrivateFd>) -> Result<Arc<Self>> {
        let mut all = lock(ALL.get());
        all.retain(|known| known.strong_count() > 0);
        let known = (all.iter().filter_map(Weak::upgrade))
            .find(|it| it.namespace == namespace && it.sender.is_open());
        let doorbells = match known {
            Some(known) => known,
            None => {
                let mut take = || sockets.pop().ok_or(Errno::MFILE);
                let new = Arc::new(Self {
                    namespace,
                    // An heir has to reach the partner.
                    sender: take()?.passed_to_children(),
                    relay: Bell::bind(take()?, SERVICE)?,
                    stock: Mutex::default(),
                });
                all.push(Arc::downgrade(&new));
                new
            }
        };
        if !sockets.is_empty() {
            sockets.truncate(doorbells.shortfall());
            lock(&doorbells.stock).unbound.append(&mut sockets);
        }
        Ok(doorbells)
    }

    /// How many more sockets it takes for every thread to sleep at once.
    pub fn shortfall(&self) -> usize {
        let (wanted, stock) = (thread::count().unwrap_or(0) + SPARE, lock(&self.stock));
        (wanted.min(DOORBELLS)).saturating_sub(stock.bound.len() + stock.unbound.len())
    }

    /// What a thread has to poll beside its own doorbell.
    pub(crate) fn twin_of(&self, doorbell: &Doorbell) -> Option<Arc<Bell>> {
        let (number, mut stock) = (doorbell.number(), lock(&self.stock));
        if let Some(twin) = stock.bound.iter().find(|twin| twin.number == number) {
            return Some(Arc::clone(twin));
        }
        let twin = Arc::new(Bell::bind(stock.unbound.pop()?, number).ok()?);
        stock.bound.push(Arc::clone(&twin));
        Some(twin)
    }

    /// As [`ProcessToken::ring`].
    pub fn ring(&self, process: ProcessToken, doorbell: usize) -> Result<()> {
        match self.send(process, doorbell, &[]) {
            Err(Errno::CONNREFUSED) => {
                self.send(process, SERVICE, &(doorbell as u16).to_ne_bytes())
            }
            rung => rung,
        }
    }

    /// As [`crate::service::request`].
    pub fn request(&self, process: ProcessToken, socket: usize) -> bool {
        self.send(process, SERVICE, &socket.to_ne_bytes()) != Err(Errno::CONNREFUSED)
    }

    fn send(&self, process: ProcessToken, doorbell: usize, message: &[u8]) -> Result<()> {
        ring_from(&self.sender, &process.address(doorbell)?, message)
    }

    /// Readable when [`Self::relay`] has something to do.
    pub fn relay_fd(&self) -> RawFd {
        self.relay.poll_entry().fd
    }

    /// Passes one ring on to the doorbell that it was meant for.
    pub fn relay(&self) {
        let mut message = [0; size_of::<usize>()];
        if let Ok(len) = self.relay.answer(&mut message) {
            match u16::read_from_bytes(&message[..len]) {
                Ok(doorbell) => Doorbell::ring_own(doorbell.into()),
                Err(_) => _ = ProcessToken::own().ring(SERVICE, &message[..len]),
            }
        }
    }
}
