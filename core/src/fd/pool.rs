//! Homes for sockets and epoll sets. A slot is reused but never freed, so a thread that found one
//! without a lock can always lock it and see whether it still holds what the thread was after.

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use super::table::FdMap;
use crate::handover::Attention;
use crate::sys::atomic_ref::AtomicRef;
use crate::sys::{self, fault, lock, lock_checked};

/// A page of them.
const SLOTS_AT_ONCE: usize = 32;

pub trait Tenant: Send + 'static {
    /// Called before any further use of a tenant that was locked during a panic.
    fn distrust(&mut self) {}

    /// A ring, a timer or another process has something for it to look at.
    fn on_event(&mut self) {}

    /// The watchdog's visit. The program `is_busy` if it has just read from some flow.
    fn on_visit(&mut self, _is_busy: bool) -> Attention {
        Attention::Quiet
    }
}

/// Sleeps with the tenant unlocked. Gives `None` if it is gone afterwards.
pub fn pause<T: Tenant>(locked: Locked<T>, time: Duration) -> Option<Locked<T>> {
    let handle = locked.handle();
    drop(locked);
    sys::pause(time);
    handle.lock()
}

/// Finds a tenant by its descriptor. An entry changes only while the tenant is locked.
pub struct Index<T: 'static>(FdMap<AtomicRef<Slot<T>>>);

impl<T: Tenant> Index<T> {
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self(FdMap::new([const { AtomicRef::none() }; _]))
    }

    #[inline(always)]
    pub fn lock(&self, fd: RawFd) -> Option<Locked<T>> {
        let entry = self.0.get(fd)?;
        loop {
            let slot = entry.get()?;
            let locked = slot.lock();
            if entry.get().is_some_and(|now| std::ptr::eq(now, slot)) {
                return locked;
            }
        }
    }

    pub fn set(&self, fd: RawFd, tenant: Option<&Locked<T>>) {
        if let Some(entry) = self.0.get_or_make(fd, AtomicRef::none) {
            entry.set(tenant.map(|locked| locked.slot));
        }
    }
}

#[repr(align(128))]
struct Slot<T> {
    tenancy: Mutex<Tenancy<T>>,
    number: usize,
}

pub struct Tenancy<T> {
    generation: u64,
    /// Apart from the lock. A fork takes every lock, and each page with one is then copied.
    pub tenant: Option<Box<T>>,
}

impl<T: Tenant> Slot<T> {
    #[inline(always)]
    fn lock(&'static self) -> Option<Locked<T>> {
        let tenancy =
            lock_checked(&self.tenancy).unwrap_or_else(|error| self.mend(error.into_inner()));
        fault::pass();
        (tenancy.tenant.is_some()).then_some(Locked {
            slot: self,
            tenancy,
        })
    }

    #[cold]
    fn mend<'a>(&self, mut tenancy: MutexGuard<'a, Tenancy<T>>) -> MutexGuard<'a, Tenancy<T>> {
        self.tenancy.clear_poison();
        tenancy.tenant.iter_mut().for_each(|it| it.distrust());
        tenancy
    }
}

/// Names one tenant of a slot, without keeping it alive.
pub struct Handle<T: 'static> {
    slot: &'static Slot<T>,
    generation: u64,
}

impl<T: Tenant> Handle<T> {
    /// Gives `None` once the tenant is gone.
    #[inline(always)]
    pub fn lock(self) -> Option<Locked<T>> {
        (self.slot.lock()).filter(|locked| locked.tenancy.generation == self.generation)
    }

    /// Small, and different for tenants that are alive at once.
    pub fn number(self) -> usize {
        self.slot.number
    }

    pub fn erased(self) -> AnyHandle {
        AnyHandle {
            slot: self.slot,
            generation: self.generation,
        }
    }
}

/// A [`Handle`] for the tenant's own parts, which do not know its type.
#[derive(Clone, Copy)]
pub struct AnyHandle {
    slot: &'static dyn AnySlot,
    generation: u64,
}

trait AnySlot: Sync {
    fn number(&self) -> usize;
    fn notify(&'static self, generation: u64);
    fn visit(&'static self, generation: u64, is_busy: bool) -> Attention;
}

impl<T: Tenant> AnySlot for Slot<T> {
    fn number(&self) -> usize {
        self.number
    }

    fn notify(&'static self, generation: u64) {
        let slot = self;
        if let Some(mut tenant) = (Handle { slot, generation }).lock() {
            tenant.on_event();
        }
    }

    fn visit(&'static self, generation: u64, is_busy: bool) -> Attention {
        match self.tenancy.try_lock() {
            Ok(mut tenancy) if tenancy.generation == generation => {
                (tenancy.tenant.as_mut()).map_or(Attention::Quiet, |it| it.on_visit(is_busy))
            }
            // Waiting for a thread that spins with the lock would make it pay for a wake-up.
            Err(TryLockError::WouldBlock) => Attention::Waiting,
            _ => Attention::Quiet,
        }
    }
}

impl AnyHandle {
    pub fn number(self) -> usize {
        self.slot.number()
    }

    /// Calls [`Tenant::on_visit`], unless another thread has the tenant locked.
    pub fn visit(self, is_busy: bool) -> Attention {
        self.slot.visit(self.generation, is_busy)
    }

    /// Calls [`Tenant::on_event`]. No lock may be held.
    pub fn notify(self) {
        self.slot.notify(self.generation);
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.slot, other.slot) && self.generation == other.generation
    }
}

/// A function that returns one must have no local left whose destructor can panic. Rust would leak
/// the result, and the lock would stay taken.
pub struct Locked<T: 'static> {
    slot: &'static Slot<T>,
    tenancy: MutexGuard<'static, Tenancy<T>>,
}

impl<T> Locked<T> {
    #[inline]
    pub fn handle(&self) -> Handle<T> {
        Handle {
            slot: self.slot,
            generation: self.tenancy.generation,
        }
    }

    pub fn replace_with(&mut self, change: impl FnOnce(T) -> T) {
        self.tenancy.tenant = (self.tenancy.tenant.take()).map(|it| Box::new(change(*it)));
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.tenancy.tenant.as_ref().expect("checked when locked")
    }
}

impl<T> DerefMut for Locked<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.tenancy.tenant.as_mut().expect("checked when locked")
    }
}

pub struct Pool<T: 'static>(Mutex<Slots<T>>);

pub struct Slots<T: 'static> {
    all: Vec<&'static Slot<T>>,
    vacant: Vec<&'static Slot<T>>,
    /// Those that have never had a tenant, and are not among `all`.
    fresh: &'static [Slot<T>],
}

impl<T: Tenant> Pool<T> {
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self(Mutex::new(Slots {
            all: Vec::new(),
            vacant: Vec::new(),
            fresh: &[],
        }))
    }

    pub fn insert(&self, make: impl FnOnce(Handle<T>) -> T) -> Locked<T> {
        let slot = lock(&self.0).take_vacant();
        let mut tenancy = lock(&slot.tenancy);
        tenancy.generation += 1;
        let generation = tenancy.generation;
        tenancy.tenant = Some(Box::new(make(Handle { slot, generation })));
        Locked { slot, tenancy }
    }

    pub fn remove(&self, mut locked: Locked<T>) {
        let slot = locked.slot;
        locked.tenancy.tenant = None;
        drop(locked);
        lock(&self.0).vacant.push(slot);
    }

    /// The tenant whose handle has this number.
    pub fn by_number(&self, number: usize) -> Option<Locked<T>> {
        let slot = *lock(&self.0).all.get(number)?;
        slot.lock()
    }

    pub fn find(&self, handle: AnyHandle) -> Option<Locked<T>> {
        (self.by_number(handle.number()))
            .filter(|found| found.tenancy.generation == handle.generation)
    }

    /// Locks each tenant in turn.
    pub fn each(&self) -> impl Iterator<Item = Locked<T>> {
        let all = lock(&self.0).all.clone();
        all.into_iter().filter_map(Slot::lock)
    }

    /// The same, but passes over those that are locked.
    pub fn each_at_rest(&self) -> impl Iterator<Item = Locked<T>> {
        let all = lock(&self.0).all.clone();
        all.into_iter().filter_map(|slot| {
            let tenancy = slot.tenancy.try_lock().ok()?;
            tenancy.tenant.is_some().then(|| Locked { slot, tenancy })
        })
    }

    /// Keeps tenants from coming and going.
    pub fn freeze(&'static self) -> MutexGuard<'static, Slots<T>> {
        lock(&self.0)
    }
}

impl<T> Slots<T> {
    fn take_vacant(&mut self) -> &'static Slot<T> {
        self.vacant.pop().unwrap_or_else(|| {
            if self.fresh.is_empty() {
                let new = |number| Slot {
                    tenancy: Mutex::new(Tenancy {
                        generation: 0,
                        tenant: None,
                    }),
                    number,
                };
                self.fresh = Vec::from_iter((self.all.len()..).take(SLOTS_AT_ONCE).map(new)).leak();
            }
            let slot = self
                .fresh
                .split_off_first()
                .expect("it has just been filled");
            self.all.push(slot);
            slot
        })
    }

    /// Locks vacant slots too: a thread may be about to find one of them empty.
    pub fn lock_all(&self) -> Vec<MutexGuard<'static, Tenancy<T>>> {
        self.all.iter().map(|slot| lock(&slot.tenancy)).collect()
    }
}
