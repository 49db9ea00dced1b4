//! The guardian, with real sockets in repair mode between two network namespaces.

mod death;
mod flow;
mod hosts;
mod life_cycle;
mod protocol;
mod rings;
mod sockets;
mod tracking;
