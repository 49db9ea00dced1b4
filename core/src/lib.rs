//! Everything that runs inside the accelerated process. The layers, from the top:
//!
//! 1. [`call`] and [`epoll`]: the program's calls, which [`wait`] where they have to.
//! 2. [`socket`]: each socket's state, found through [`fd`]. It drives the machines of [`handover`].
//! 3. [`ring`]: what carries a borrowed flow. [`probe`] tries each kind for `accel doctor`.
//! 4. [`host`] and [`guardian`]: the host's rules, and the privileged helper. [`capture`]: taps.
//!    [`service`]: our thread.
//! 5. [`shm`]: queues and doorbells between processes.
//! 6. [`handover`], [`stats`] and [`config`].
//! 7. [`sys`]: system calls that bypass our hooks. [`proto`]: headers and TCP, with no I/O.
//!
//! Calls go down, except that a socket tells its [`epoll`] sets and [`wait`]s of a change.
//! Only [`sys`], [`shm`] and the device drivers may use `unsafe`.

#![deny(unsafe_code)]

pub mod call;
pub mod capture;
pub mod config;
pub mod epoll;
pub mod fd;
#[cfg(all(any(test, fuzzing), not(loom)))]
#[allow(unsafe_code)]
pub mod fuzz_support;
pub mod guardian;
pub mod handover;
pub mod host;
pub mod probe;
pub mod proto;
pub mod ring;
pub mod service;
#[allow(unsafe_code)]
pub mod shm;
pub mod socket;
pub mod stats;
#[allow(unsafe_code)]
pub mod sys;
pub mod wait;
