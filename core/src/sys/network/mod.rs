//! The kernel's interfaces, routes and neighbours.

mod interface;

pub use interface::{Interface, InterfaceKind};
