//! Each test has a veth pair of its own, between two network namespaces of its own.

mod lifetime;
mod steering;
mod traffic;
pub mod wire;
