//! Everything that runs inside the accelerated process. Each layer calls only those below it:
//! [`wait`], [`socket`], [`ring`], [`proto`], then [`stats`], [`config`] and [`sys`].

pub mod config;
pub mod handover;
pub mod proto;
pub mod ring;
pub mod socket;
pub mod stats;
pub mod sys;
pub mod wait;
