//! The headers of packets that leave an interface, after every rule of the host has had its say.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, SKF_AD_OFF, sock_filter};
use rustix::net::{AddressFamily, RecvFlags, SocketType};

use crate::proto::layout::{ETHERNET_HEADER, VLAN_TAG};
use crate::sys::Result;
use crate::sys::private_fd::PrivateFd;
use crate::sys::raw::{input, syscall};

/// An IPv6 header and the ports.
const SNAPSHOT: usize = 44;
/// A VLAN interface without `reorder_hdr` has the tag in its frames.
const LONGEST_FRAME: usize = ETHERNET_HEADER + VLAN_TAG + SNAPSHOT;

/// It takes CAP_NET_RAW.
pub struct Tap {
    socket: PrivateFd,
    /// The length of the link's header, which is read only on Ethernet.
    link_header: usize,
}

pub struct Tapped {
    /// Zeros on any other link.
    pub next_hop: [u8; 6],
    /// Its start, padded with zeros.
    pub packet: [u8; SNAPSHOT],
}

impl Tap {
    /// A filter's jumps are short.
    pub const MOST_SELECTED: usize = 128;

    pub fn open(interface: u32) -> Result<Self> {
        let (kind, link_header) = match super::interface::is_ethernet(interface)? {
            true => (SocketType::RAW, ETHERNET_HEADER),
            false => (SocketType::DGRAM, 0),
        };
        let socket = PrivateFd::socket(AddressFamily::PACKET, kind, None)?;
        let tap = Self {
            socket,
            link_header,
        };
        tap.select(&[])?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: interface.cast_signed(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        tap.socket.with_socket(|socket| {
            let arguments = [socket.0 as usize, input(&address), size_of_val(&address)];
            // SAFETY: the kernel only reads the address.
            unsafe { syscall(libc::SYS_bind, arguments) }
        })?;
        Ok(tap)
    }

    /// From now on it keeps those with any of these source and destination ports.
    pub fn select(&self, ports: &[[u16; 2]]) -> Result<()> {
        assert!(ports.len() <= Self::MOST_SELECTED);
        let step = |code: u32, k: u32, jt: usize, jf: usize| sock_filter {
            code: code as u16,
            jt: jt as u8,
            jf: jf as u8,
            k,
        };
        let load = |at: i32| step(BPF_LD | BPF_ABS, at as u32, 0, 0);
        let test = |value, if_equal, otherwise| {
            step(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, otherwise)
        };
        let mut code = vec![
            load(SKF_AD_OFF + libc::SKF_AD_PKTTYPE),
            test(libc::PACKET_OUTGOING.into(), 0, 5 + ports.len()),
            load(SKF_AD_OFF + libc::SKF_AD_PROTOCOL),
            test(libc::ETH_P_IPV6 as u32, 2, 0),
            load(libc::SKF_NET_OFF + 20),
            step(BPF_JMP | libc::BPF_JA, 1, 0, 0),
            load(libc::SKF_NET_OFF + 40),
        ];
        for (index, &[source, destination]) in ports.iter().enumerate() {
            let both = u32::from(source) << 16 | u32::from(destination);
            code.push(test(both, ports.len() - index, 0));
        }
        code.extend([0, LONGEST_FRAME as u32].map(|len| step(BPF_RET, len, 0, 0)));
        let (option, program) = (
            (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER),
            [code.len(), input(&code[..])],
        );
        self.socket
            .with_socket(|socket| socket.set_option(option, program))
    }

    pub fn next(&self) -> Option<Tapped> {
        let mut frame = [0; LONGEST_FRAME];
        let room = &mut frame[ETHERNET_HEADER - self.link_header..];
        (self
            .socket
            .with(|fd| rustix::net::recv(fd, room, RecvFlags::DONTWAIT)))
        .ok()?;
        let is_tagged =
            frame[ETHERNET_HEADER - 2..].starts_with(&(libc::ETH_P_8021Q as u16).to_be_bytes());
        Some(Tapped {
            next_hop: *frame.first_chunk()?,
            packet: *frame[ETHERNET_HEADER + VLAN_TAG * usize::from(is_tagged)..].first_chunk()?,
        })
    }

    /// The kernel takes milliseconds over it.
    pub fn close(self) {
        self.socket.close_unlocked();
    }
}
