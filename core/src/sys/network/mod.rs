//! The kernel's interfaces, routes and neighbours, in the calling thread's network namespace.

mod groups;
mod interface;
mod monitor;
mod neighbour;
mod route;
mod rtnl;
pub mod subnet;
mod tap;

use rustix::net::{AddressFamily, SocketType};

use super::private_fd::PrivateFd;
use super::spare::{self, Kind};

pub use groups::{Groups, group_notices, groups};
pub use interface::{
    Bond, Interface, InterfaceKind, IpoibLink, carries_vlans, interface, interfaces, ports_of,
    xdp_program_on,
};
pub use monitor::{Changes, Monitor};
pub use neighbour::{Staleness, neighbour};
pub use route::{Route, RouteKind, RouteQuery, provide_default_ttl, route};
pub use rtnl::RtnlWait;
pub use tap::{Tap, Tapped};

/// The same in every namespace.
pub const LOOPBACK_INDEX: u32 = 1;

fn open_witness() -> crate::sys::Result<PrivateFd> {
    PrivateFd::socket(AddressFamily::UNIX, SocketType::DGRAM, None)
}

/// Lets the service thread call [`namespace`] without opening anything.
pub fn provide_witness() {
    spare::provide(Kind::NamespaceSocket, open_witness);
}

/// Tells the calling thread's network namespace from others. Linux 5.14 and later can.
pub fn namespace() -> Option<u64> {
    let witness = spare::take(Kind::NamespaceSocket, open_witness).ok()?;
    let namespace = witness.with_socket(|socket| Ok(socket.namespace()));
    spare::put_back(Kind::NamespaceSocket, witness);
    namespace.ok()?
}
