//! The guardian, with real sockets in repair mode between two network namespaces.

mod channel;
mod death;
mod examining;
mod flow;
mod grants;
mod hosts;
mod life_cycle;
mod limits;
mod processes;
mod protocol;
mod rings;
mod service;
mod sharing;
mod sockets;
mod succession;
mod tracking;
