//! The finding that the kernel would send a route's datagrams as they are, with no IPsec.

use std::net::SocketAddr;

use crate::stats::Reason;
use crate::sys::Errno;
use crate::sys::clock::Moment;
use crate::sys::network::{self, Route};

pub struct Probe {
    route: Route,
    expires: Moment,
}

impl Probe {
    /// It opens a socket.
    pub fn make(
        route: Route,
        link_mtu: u32,
        destination: SocketAddr,
        expires: Moment,
    ) -> Result<Self, Reason> {
        let is_plain =
            |mtu| mtu == route.path_mtu(link_mtu) && !network::may_hide_tunnel(&route, link_mtu);
        match network::datagram_mtu(&route, destination) {
            Ok(mtu) if is_plain(mtu) => Ok(Self { route, expires }),
            Ok(_) | Err(Errno::PERM) => Err(Reason::Encapsulated),
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Err(Reason::OutOfResources),
            Err(_) => Err(Reason::NoNextHop),
        }
    }

    /// Whether sends along `route` can rely on it for all the time up to `until`.
    pub fn covers(&self, route: &Route, until: Moment) -> bool {
        self.route == *route && until <= self.expires
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sys::network::RouteKind;

    #[test]
    fn a_probe_covers_its_own_route_until_it_expires() {
        let route = Route {
            kind: RouteKind::Multicast,
            interface: 2,
            source: [192, 0, 2, 1].into(),
            next_hop: [239, 1, 1, 1].into(),
            mtu: None,
            hop_limit: None,
        };
        let (earlier, moment) = (Moment::now(), Duration::from_nanos(1));
        let expires = earlier + moment;
        let probe = Probe { route, expires };
        assert!(probe.covers(&route, earlier));
        assert!(!probe.covers(&route, expires + moment));
        assert!(!probe.covers(
            &Route {
                interface: 3,
                ..route
            },
            earlier
        ));
    }
}
