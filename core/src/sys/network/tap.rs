//! The headers of packets that leave an interface, after every rule of the host has had its say.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, SKF_AD_OFF, sock_filter};
use rustix::net::{AddressFamily, RecvFlags, SocketType};

use crate::sys::Result;
use crate::sys::private_fd::PrivateFd;
use crate::sys::raw::{input, syscall};

/// An IPv6 header and the ports.
const SNAPSHOT: usize = 44;

/// It takes CAP_NET_RAW.
pub struct Tap(PrivateFd);

impl Tap {
    /// A filter's jumps are short.
    pub const MOST_SELECTED: usize = 128;

    pub fn open(interface: u32) -> Result<Self> {
        let tap = Self(PrivateFd::socket(
            AddressFamily::PACKET,
            SocketType::DGRAM,
            None,
        )?);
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
        tap.0.with_socket(|socket| {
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
            load(20),
            step(BPF_JMP | libc::BPF_JA, 1, 0, 0),
            load(40),
        ];
        for (index, &[source, destination]) in ports.iter().enumerate() {
            let both = u32::from(source) << 16 | u32::from(destination);
            code.push(test(both, ports.len() - index, 0));
        }
        code.extend([0, SNAPSHOT as u32].map(|len| step(BPF_RET, len, 0, 0)));
        let (option, program) = (
            (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER),
            [code.len(), input(&code[..])],
        );
        self.0
            .with_socket(|socket| socket.set_option(option, program))
    }

    /// The start of the next packet, padded with zeros.
    pub fn next(&self) -> Option<[u8; SNAPSHOT]> {
        let mut packet = [0; SNAPSHOT];
        (self
            .0
            .with(|fd| rustix::net::recv(fd, &mut packet, RecvFlags::DONTWAIT)))
        .ok()?;
        Some(packet)
    }

    /// The kernel takes milliseconds over it.
    pub fn close(self) {
        self.0.close_unlocked();
    }
}
