//! Homes for sockets and epoll sets. A slot is reused but never freed, so a thread that found one
//! without a lock can always lock it and see whether it still holds what the thread was after.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

use crate::sys::{fault, lock};

#[repr(align(128))]
pub struct Slot<T> {
    tenancy: Mutex<Tenancy<T>>,
    number: usize,
    distrust: fn(&mut T),
}

pub struct Tenancy<T> {
    generation: u64,
    pub tenant: Option<T>,
}

impl<T> Slot<T> {
    #[inline(always)]
    pub fn lock(&'static self) -> Option<Locked<T>> {
        let tenancy = (self.tenancy.lock()).unwrap_or_else(|error| self.mend(error.into_inner()));
        fault::pass();
        (tenancy.tenant.is_some()).then_some(Locked {
            slot: self,
            tenancy,
        })
    }

    #[cold]
    fn mend<'a>(&self, mut tenancy: MutexGuard<'a, Tenancy<T>>) -> MutexGuard<'a, Tenancy<T>> {
        self.tenancy.clear_poison();
        tenancy.tenant.iter_mut().for_each(self.distrust);
        tenancy
    }
}

/// Names one tenant of a slot, without keeping it alive.
pub struct Handle<T: 'static> {
    slot: &'static Slot<T>,
    generation: u64,
}

impl<T> Handle<T> {
    /// Gives `None` once the tenant is gone.
    #[inline(always)]
    pub fn lock(self) -> Option<Locked<T>> {
        (self.slot.lock()).filter(|locked| locked.tenancy.generation == self.generation)
    }

    /// Small, and different for tenants that are alive at once.
    pub fn number(self) -> usize {
        self.slot.number
    }

    pub(super) fn slot(self) -> &'static Slot<T> {
        self.slot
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
    distrust: fn(&mut T),
}

impl<T> Pool<T> {
    /// `distrust` gets a tenant that was locked during a panic, before anyone else does.
    pub const fn new(distrust: fn(&mut T)) -> Self {
        Self(Mutex::new(Slots {
            all: Vec::new(),
            vacant: Vec::new(),
            distrust,
        }))
    }

    pub fn insert(&self, make: impl FnOnce(Handle<T>) -> T) -> Locked<T> {
        let slot = lock(&self.0).take_vacant();
        let mut tenancy = lock(&slot.tenancy);
        tenancy.generation += 1;
        let generation = tenancy.generation;
        tenancy.tenant = Some(make(Handle { slot, generation }));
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
            let slot = &*Box::leak(Box::new(Slot {
                tenancy: Mutex::new(Tenancy {
                    generation: 0,
                    tenant: None,
                }),
                number: self.all.len(),
                distrust: self.distrust,
            }));
            self.all.push(slot);
            slot
        })
    }

    /// Locks vacant slots too: a thread may be about to find one of them empty.
    pub fn lock_all(&self) -> Vec<MutexGuard<'static, Tenancy<T>>> {
        self.all.iter().map(|slot| lock(&slot.tenancy)).collect()
    }
}
