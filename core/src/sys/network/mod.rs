//! The kernel's interfaces, routes and neighbours, in the calling thread's network namespace.

mod interface;
mod monitor;
mod neighbour;
mod route;

pub use interface::{Interface, InterfaceKind, interface, interfaces};
pub use monitor::{Changes, Monitor};
pub use neighbour::neighbour;
pub use route::{Route, RouteKind, RouteQuery, route};
