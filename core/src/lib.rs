//! Everything that runs inside the accelerated process. Each layer calls only those below it:
//! [`wait`], [`socket`], [`ring`], [`proto`], then [`stats`], [`config`] and [`sys`].

pub mod capture;
pub mod config;
#[cfg(all(any(test, fuzzing), not(loom)))]
pub mod fuzz_support;
pub mod guardian;
pub mod handover;
pub mod probe;
pub mod proto;
pub mod ring;
pub mod service;
pub mod shm;
pub mod socket;
pub mod stats;
pub mod sys;
pub mod wait;
