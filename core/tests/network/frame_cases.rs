//! Odd frames, and what becomes of each.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use sockaccel_core::proto::FrameError::{self, Checksum, Foreign, Malformed, Unsupported};
use sockaccel_core::proto::Framing;

pub const NEAR: Framing = Framing {
    mac: [2, 0, 0, 0, 0, 1],
    vlan: None,
    accepts_unfinished_checksum: false,
};
pub const PORT: u16 = 700;
pub const PAYLOAD: &[u8] = b"a payload";

const HOP_BY_HOP: u8 = 0;
const UDP: u8 = 17;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

/// The parts of a frame, any of which can be wrong.
#[derive(Clone)]
pub struct Draft {
    pub mac: [u8; 6],
    pub tags: &'static [u8],
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// IPv4 options or IPv6 extension headers.
    pub options: &'static [u8],
    /// A byte of the IP header to set before its checksum is made.
    pub ip_byte: Option<(usize, u8)>,
    pub udp_len: Option<u16>,
    pub udp_checksum: Option<u16>,
    /// Bytes in the IP packet after the datagram, and in the frame after the packet.
    pub surplus: usize,
    pub padding: usize,
}

pub fn v4() -> Draft {
    Draft {
        mac: NEAR.mac,
        tags: &[],
        source: [10, 0, 0, 2].into(),
        destination: [10, 0, 0, 1].into(),
        protocol: UDP,
        options: &[],
        ip_byte: None,
        udp_len: None,
        udp_checksum: None,
        surplus: 0,
        padding: 0,
    }
}

pub fn v6() -> Draft {
    v4().from("fd00::2").to("fd00::1")
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

fn checksum(bytes: &[u8]) -> u16 {
    Sum16BitWords::new()
        .add_slice(bytes)
        .ones_complement()
        .to_be()
}

impl Draft {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn from(self, source: &str) -> Self {
        self.with(|draft| draft.source = source.parse().unwrap())
    }

    fn to(self, destination: &str) -> Self {
        self.with(|draft| draft.destination = destination.parse().unwrap())
    }

    fn options(self, protocol: u8, options: &'static [u8]) -> Self {
        Self {
            protocol,
            options,
            ..self
        }
    }

    pub fn sender(&self) -> SocketAddr {
        (self.source, 9).into()
    }

    /// What a sender that leaves the checksum to its device puts there.
    pub fn unfinished_checksum(&self) -> u16 {
        !checksum(&self.pseudo_header())
    }

    fn addresses(&self) -> Vec<u8> {
        [self.source, self.destination].map(octets).concat()
    }

    fn pseudo_header(&self) -> Vec<u8> {
        [self.addresses(), vec![0, UDP, 0, 8 + PAYLOAD.len() as u8]].concat()
    }

    fn segment(&self) -> Vec<u8> {
        let len = self.udp_len.unwrap_or(8 + PAYLOAD.len() as u16);
        let with = |checksum| {
            let header = [self.sender().port(), PORT, len, checksum].map(u16::to_be_bytes);
            [header.as_flattened(), PAYLOAD].concat()
        };
        let right = checksum(&[self.pseudo_header(), with(0)].concat());
        [
            with(self.udp_checksum.unwrap_or(right)),
            vec![0x55; self.surplus],
        ]
        .concat()
    }

    pub fn frame(&self) -> Vec<u8> {
        let segment = self.segment();
        let (options_len, protocol) = (self.options.len() as u8, self.protocol);
        let (words, len) = (0x45 + options_len / 4, options_len + segment.len() as u8);
        let (ethertype, start): (u16, &[u8]) = match self.source {
            IpAddr::V4(_) => (
                0x0800,
                &[words, 0, 0, 20 + len, 0, 0, 0, 0, 64, protocol, 0, 0],
            ),
            IpAddr::V6(_) => (0x86dd, &[0x60, 0, 0, 0, 0, len, protocol, 64]),
        };
        let mut header = [start, &self.addresses(), self.options].concat();
        if let Some((offset, byte)) = self.ip_byte {
            header[offset] = byte;
        }
        if self.source.is_ipv4() {
            let checksum = checksum(&header);
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        let link = [
            &self.mac,
            &[2, 0, 0, 0, 0, 2],
            self.tags,
            &ethertype.to_be_bytes(),
        ];
        [link.concat(), header, segment, vec![0x55; self.padding]].concat()
    }
}

pub type Case = (&'static str, Draft, Result<(), FrameError>);

#[rustfmt::skip]
fn of_either_family(plain: fn() -> Draft) -> Vec<Case> {
    vec![
        ("plain", plain(), Ok(())),
        ("Ethernet padding", plain().with(|d| d.padding = 9), Ok(())),
        ("surplus after UDP", plain().with(|d| d.surplus = 3), Ok(())),
        ("priority tag", plain().with(|d| d.tags = &[0x81, 0, 0xa0, 0]), Ok(())),
        ("two priority tags", plain().with(|d| d.tags = &[0x88, 0xa8, 0, 0, 0x81, 0, 0, 0]), Ok(())),
        ("broadcast MAC", plain().with(|d| d.mac = [0xff; 6]), Ok(())),
        ("other VLAN", plain().with(|d| d.tags = &[0x81, 0, 0, 5]), Err(Foreign)),
        ("other MAC", plain().with(|d| d.mac[5] = 9), Err(Foreign)),
        ("TCP", plain().with(|d| d.protocol = 6), Err(Unsupported)),
        ("wrong version", plain().with(|d| d.ip_byte = Some((0, 0x55))), Err(Malformed)),
        ("UDP length too long", plain().with(|d| (d.udp_len, d.padding) = (Some(18), 9)), Err(Malformed)),
        ("UDP length too short", plain().with(|d| d.udp_len = Some(7)), Err(Malformed)),
        ("wrong UDP checksum", plain().with(|d| d.udp_checksum = Some(1)), Err(Checksum)),
    ]
}

#[rustfmt::skip]
fn of_ipv4() -> Vec<Case> {
    let options = |options| v4().options(UDP, options);
    vec![
        ("no checksum", v4().with(|d| d.udp_checksum = Some(0)), Ok(())),
        ("TTL 0", v4().with(|d| d.ip_byte = Some((8, 0))), Ok(())),
        ("reserved flag", v4().with(|d| d.ip_byte = Some((6, 0xc0))), Ok(())),
        ("UDP length 0", v4().with(|d| d.udp_len = Some(0)), Err(Malformed)),
        ("short header", v4().with(|d| d.ip_byte = Some((0, 0x44))), Err(Malformed)),
        ("packet too long", v4().with(|d| d.ip_byte = Some((3, 38))), Err(Malformed)),
        ("packet too short", v4().with(|d| d.ip_byte = Some((3, 19))), Err(Malformed)),
        ("first fragment", v4().with(|d| d.ip_byte = Some((6, 0x20))), Err(Unsupported)),
        ("last fragment", v4().with(|d| d.ip_byte = Some((7, 9))), Err(Unsupported)),
        ("to a group", v4().to("224.0.0.1"), Ok(())),
        ("from nobody to the link", v4().from("0.0.0.0").to("224.0.0.1"), Ok(())),
        ("from nobody", v4().from("0.0.0.0"), Err(Malformed)),
        ("from a group", v4().from("239.1.1.1"), Err(Malformed)),
        ("from everybody", v4().from("255.255.255.255"), Err(Malformed)),
        ("from loopback", v4().from("127.0.0.2"), Err(Malformed)),
        ("to loopback", v4().to("127.0.0.1"), Err(Malformed)),
        ("no options", options(&[1, 1, 0, 99]), Ok(())),
        ("unknown option", options(&[30, 4, 1, 2]), Ok(())),
        ("router alert", options(&[148, 4, 0, 0]), Ok(())),
        ("record route", options(&[7, 7, 4, 0, 0, 0, 0, 0]), Ok(())),
        ("timestamp", options(&[68, 8, 5, 0, 0, 0, 0, 0]), Ok(())),
        ("full timestamp", options(&[68, 4, 5, 0xe0]), Ok(())),
        ("overflowed timestamp", options(&[68, 4, 5, 0xf0]), Err(Malformed)),
        ("cramped timestamp", options(&[68, 8, 5, 1, 0, 0, 0, 0]), Err(Malformed)),
        ("cramped route", options(&[7, 7, 5, 0, 0, 0, 0, 0]), Err(Malformed)),
        ("two routes", options(&[7, 3, 4, 7, 3, 4, 0, 0]), Err(Malformed)),
        ("short router alert", options(&[148, 2, 0, 0]), Err(Malformed)),
        ("option too long", options(&[30, 5, 0, 0]), Err(Malformed)),
        ("option too short", options(&[30, 0, 0, 0]), Err(Malformed)),
        ("source route", options(&[131, 7, 4, 10, 9, 9, 9, 0]), Err(Unsupported)),
    ]
}

#[rustfmt::skip]
fn of_ipv6() -> Vec<Case> {
    let hop = |options| v6().options(HOP_BY_HOP, options);
    let end = |options| v6().options(DESTINATION_OPTIONS, options);
    vec![
        ("no checksum", v6().with(|d| d.udp_checksum = Some(0)), Err(Checksum)),
        ("packet too long", v6().with(|d| d.ip_byte = Some((5, 18))), Err(Malformed)),
        ("empty packet", v6().with(|d| d.ip_byte = Some((5, 0))), Err(Malformed)),
        ("to a group", v6().to("ff02::1"), Ok(())),
        ("to a group of one interface", v6().to("ff01::1"), Err(Malformed)),
        ("from nobody", v6().from("::"), Ok(())),
        ("from a group", v6().from("ff02::1"), Err(Malformed)),
        ("from loopback", v6().from("::1"), Err(Malformed)),
        ("to loopback", v6().to("::1"), Err(Malformed)),
        ("to a mapped address", v6().to("::ffff:10.0.0.1"), Err(Malformed)),
        ("router alert", hop(&[UDP, 0, 5, 2, 0, 0, 1, 0]), Ok(())),
        ("optional option", end(&[UDP, 0, 30, 3, 1, 2, 3, 0]), Ok(())),
        ("both headers", hop(&[60, 0, 1, 4, 0, 0, 0, 0, UDP, 0, 0, 0, 0, 0, 0, 0]), Ok(())),
        ("late hop-by-hop", end(&[0, 0, 1, 4, 0, 0, 0, 0, UDP, 0, 1, 4, 0, 0, 0, 0]), Err(Malformed)),
        ("long padding", end(&[UDP, 1, 1, 4, 0, 0, 0, 0, 1, 6, 0, 0, 0, 0, 0, 0]), Err(Malformed)),
        ("dirty padding", end(&[UDP, 0, 1, 4, 0, 0, 0, 1]), Err(Malformed)),
        ("long router alert", hop(&[UDP, 0, 5, 4, 0, 0, 0, 0]), Err(Malformed)),
        ("option too long", hop(&[UDP, 0, 30, 5, 0, 0, 0, 0]), Err(Malformed)),
        ("header too long", hop(&[UDP, 9, 1, 4, 0, 0, 0, 0]), Err(Malformed)),
        ("mandatory option", end(&[UDP, 0, 94, 4, 0, 0, 0, 0]), Err(Unsupported)),
        ("routing header", v6().options(ROUTING, &[UDP, 0, 9, 1, 0, 0, 0, 0]), Err(Unsupported)),
        ("fragment", v6().options(FRAGMENT, &[UDP, 0, 0, 9, 0, 0, 0, 1]), Err(Unsupported)),
    ]
}

pub fn cases() -> Vec<Case> {
    [
        of_either_family(v4),
        of_either_family(v6),
        of_ipv4(),
        of_ipv6(),
    ]
    .concat()
}
