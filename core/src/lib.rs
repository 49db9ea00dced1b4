//! Everything that runs inside the accelerated process. Each layer calls only those below it:
//!
//! 1. [`wait`] and [`socket`]: the program's calls, and when a flow is borrowed and given back.
//! 2. [`ring`]: what carries a borrowed flow. [`probe`] tries each kind for `accel doctor`.
//! 3. [`guardian`], [`capture`] and [`service`]: the privileged helper, taps, and our thread.
//! 4. [`shm`]: queues and doorbells between processes.
//! 5. [`handover`], [`stats`] and [`config`].
//! 6. [`sys`]: system calls that bypass our hooks. [`proto`]: headers and TCP, with no I/O.
//!
//! Only [`sys`], [`shm`] and the device drivers may use `unsafe`.

#![deny(unsafe_code)]

pub mod capture;
pub mod config;
#[cfg(all(any(test, fuzzing), not(loom)))]
#[allow(unsafe_code)]
pub mod fuzz_support;
pub mod guardian;
pub mod handover;
pub mod probe;
pub mod proto;
pub mod ring;
pub mod service;
#[allow(unsafe_code)]
pub mod shm;
#[expect(unsafe_code, reason = "TEMPORARY: until the socket layer is rewritten")]
pub mod socket;
pub mod stats;
#[allow(unsafe_code)]
pub mod sys;
#[expect(unsafe_code, reason = "TEMPORARY: until the socket layer is rewritten")]
pub mod wait;
