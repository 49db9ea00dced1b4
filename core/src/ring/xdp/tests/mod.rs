//! Each test has a veth pair of its own, between two network namespaces of its own.

mod lifetime;
mod steering;
pub mod tcp;
mod traffic;
pub mod wire;
