//! Selecting a NIC ring's frames by descriptor. A ring knows none, so this goes by the addresses
//! that the process lists for its sockets.

use std::collections::HashSet;
use std::fs::File;
use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use sockaccel_core::capture::format::{Record, Request, kind};
use sockaccel_core::proto::Protocol;

use crate::reading::decode::{self, Since};

/// The set starts afresh at this size, and so forgets the sockets that have closed.
const MOST_SOCKETS: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Addresses {
    protocol: &'static str,
    /// `None` for the wildcard.
    local: Option<IpAddr>,
    port: u16,
    peer: Option<(IpAddr, u16)>,
}

impl Addresses {
    fn new(protocol: &'static str, local: SocketAddr, peer: Option<SocketAddr>) -> Self {
        Self {
            protocol,
            local: Some(local.ip().to_canonical()).filter(|ip| !ip.is_unspecified()),
            port: local.port(),
            peer: peer.map(|peer| (peer.ip().to_canonical(), peer.port())),
        }
    }

    fn of_frame(frame: &[u8], is_sent: bool) -> Option<Self> {
        let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let ips: [IpAddr; 2] = match packet.net? {
            LaxNetSlice::Ipv4(ip) => {
                [ip.header().source(), ip.header().destination()].map(From::from)
            }
            LaxNetSlice::Ipv6(ip) => {
                [ip.header().source(), ip.header().destination()].map(From::from)
            }
            _ => return None,
        };
        let (protocol, ports) = match packet.transport? {
            TransportSlice::Tcp(tcp) => {
                (Protocol::Tcp, [tcp.source_port(), tcp.destination_port()])
            }
            TransportSlice::Udp(udp) => {
                (Protocol::Udp, [udp.source_port(), udp.destination_port()])
            }
            _ => return None,
        };
        let end = |index: usize| SocketAddr::new(ips[index], ports[index]);
        let [local, peer] = if is_sent { [0, 1] } else { [1, 0] }.map(end);
        Some(Self::new(protocol.name(), local, Some(peer)))
    }

    /// Those of every socket that a frame with these could belong to.
    fn widening(self) -> impl Iterator<Item = Self> {
        let unconnected = Self { peer: None, ..self };
        let wildcard = Self {
            local: None,
            ..unconnected
        };
        let is_udp = self.protocol == Protocol::Udp.name();
        let wider = [unconnected, wildcard].into_iter().filter(move |_| is_udp);
        std::iter::once(self).chain(wider)
    }
}

#[derive(Default)]
pub struct FrameFilter {
    selected: HashSet<Addresses>,
}

impl FrameFilter {
    pub fn new(request: &Request, file: &File) -> Self {
        let mut filter = Self::default();
        filter.add_open_sockets(request, file);
        filter
    }

    /// Takes out the frames of other sockets. The process has done so for all other records.
    pub fn narrow(&mut self, records: &mut Vec<(Record, Vec<u8>)>, request: &Request, file: &File) {
        if request.descriptors.is_empty() {
            return;
        }
        if !records.iter().all(|(it, bytes)| self.keeps(it, bytes)) {
            self.add_open_sockets(request, file);
            records.retain(|(record, bytes)| self.keeps(record, bytes));
        }
    }

    fn keeps(&self, record: &Record, bytes: &[u8]) -> bool {
        let is_selected = |frame: Addresses| frame.widening().any(|it| self.selected.contains(&it));
        matches!(record.kind, kind::STREAM | kind::DATAGRAM)
            || Addresses::of_frame(bytes, record.is_sent != 0).is_some_and(is_selected)
    }

    fn add_open_sockets(&mut self, request: &Request, file: &File) {
        let Ok(Some(process)) = decode::read(file, Since::Start) else {
            return;
        };
        if self.selected.len() > MOST_SOCKETS {
            self.selected.clear();
        }
        let sockets = (process.sockets.iter()).filter(|socket| request.wants(socket.fd));
        self.selected.extend(sockets.filter_map(|socket| {
            Some(Addresses::new(socket.protocol, socket.local?, socket.peer))
        }));
    }
}
