//! The programs that give one socket all that this host sends to a spare UDP port.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Release;

use rustix::mm::ProtFlags;
use rustix::net::{AddressFamily, SocketType, ipproto};

use super::assembler::Register::{self, R0, R1, R2, R3, R4, R6, R7, R8, R9, Stack};
use super::assembler::Test::{Differs, Equal};
use super::assembler::Width::{self, U8, U16, U32, U64};
use super::assembler::{Assembler, Helper, Label};
use super::counter::{self, Counter};
use super::headers::{IP, IPV4, IPV6, IpLayout};
use super::{ATTACH_TO_LOOKUP, FileArray, ProgramKind, create_shared_array, link, load};
use crate::sys::Result;
use crate::sys::filters::tcx;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::mapping::{Mapping, PAGE};
use crate::sys::network::LOOPBACK_INDEX;
use crate::sys::private_fd::{PrivateFd, Registry};

const CONTEXT: Register = R6;
const SENDER: Register = R9;
const SCRATCH: (Register, i16) = (Stack, -8);

// In `struct bpf_sk_lookup`.
const LOOKUP_FAMILY: (Register, i16) = (CONTEXT, 8);
const LOOKUP_PROTOCOL: (Register, i16) = (CONTEXT, 12);
const LOOKUP_SOURCE_IPV4: i16 = 16;
const LOOKUP_SOURCE_IPV6: i16 = 20;
const LOOKUP_SOURCE_PORT: i16 = 36;
const LOOKUP_IPV4: (Register, i16) = (CONTEXT, 40);
const LOOKUP_IPV6: (Register, i16) = (CONTEXT, 44);
const LOOKUP_PORT: (Register, i16) = (CONTEXT, 60);

/// A word for the port, and one for each four bytes of the address, as a packet has them.
const SENDER_WORDS: usize = 5;

/// Where the program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// In the look-up of a socket. It cannot choose a connected one, and an IPv6 group never gets there.
    Lookup,
    /// At loopback's ingress, from Linux 6.6. An SO_REUSEPORT group overrules its choice. It comes
    /// and goes slowly, with an RCU grace period each time.
    Ingress,
}

pub struct Assigner {
    link: PrivateFd,
    sockets: FileArray,
    sender: Mapping,
    assigned: Counter,
    /// Only [`Stage::Ingress`] comes before the host's rules.
    witness: Option<Witness>,
}

impl Assigner {
    pub fn attach(socket: KernelSocket, stage: Stage, port: u16, is_ipv4: bool) -> Result<Self> {
        let (sockets, (assigned, count)) = (FileArray::of_one_socket()?, Counter::new()?);
        let ip = if is_ipv4 { &IPV4 } else { &IPV6 };
        let witness = (stage == Stage::Ingress)
            .then(|| Witness::open(ip, port))
            .transpose()?;
        let sender_map = create_shared_array(SENDER_WORDS * size_of::<u64>(), 1)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let sender = sender_map.with(|fd| Mapping::of_map(fd, 0, PAGE, access))?;
        let program = {
            let mut registry = Registry::lock();
            let maps = [
                registry.borrow(&sockets.0)?,
                registry.borrow(&sender_map)?,
                registry.borrow(&count)?,
            ];
            let (kind, code) = program(stage, ip, port, maps);
            registry.adopt(load(kind, &code.finish())?)?
        };
        let link = match stage {
            Stage::Lookup => {
                let namespace = socket.open_namespace()?;
                let mut registry = Registry::lock();
                let target = registry.borrow(&namespace)?.as_raw_fd() as u32;
                let link = link(registry.borrow(&program)?, target, ATTACH_TO_LOOKUP, 0)?;
                registry.adopt(link)?
            }
            Stage::Ingress => {
                let link = program.with(|fd| link(fd, LOOPBACK_INDEX, tcx::INGRESS, 0))?;
                Registry::lock().adopt(link)?
            }
        };
        sockets.set_number(0, Some(socket.0))?;
        Ok(Self {
            link,
            sockets,
            sender,
            assigned,
            witness,
        })
    }

    /// From now on it takes only this sender's datagrams, and so none that source NAT has changed.
    /// Gives a test of whether one has got to the socket.
    pub fn expect(&self, sender: SocketAddr) -> impl Fn() -> bool {
        let address = match sender.ip() {
            IpAddr::V4(v4) => v4.octets().to_vec(),
            IpAddr::V6(v6) => v6.octets().to_vec(),
        };
        let parts = address
            .as_chunks()
            .0
            .iter()
            .map(|&it| u32::from_ne_bytes(it));
        let values = [sender.port().to_be().into()].into_iter().chain(parts);
        for (word, value) in self.sender.words().iter().zip(values) {
            word.store(value.into(), Release);
        }
        let admitted = || self.witness.as_ref().map(|it| it.admitted.get());
        let before = (self.assigned.get(), admitted());
        move || self.assigned.get() > before.0 && (before.1.is_none() || admitted() > before.1)
    }
}

impl Drop for Assigner {
    fn drop(&mut self) {
        // The kernel frees a map late, and a socket in one has other methods.
        let _ = self.sockets.set(0, None);
        self.link.close_unlocked();
    }
}

fn program(
    stage: Stage,
    ip: &IpLayout,
    port: u16,
    [sockets, sender, count]: [BorrowedFd<'_>; 3],
) -> (ProgramKind, Assembler) {
    const NO_REUSEPORT: i32 = 2;
    const LOOKUP_PASS: i32 = 1;
    const TCX_NEXT: i32 = -1;
    let (mut code, mut done) = (Assembler::default(), Label::default());
    code.set(CONTEXT, R1);
    code.store_constant(U64, SCRATCH, 0);
    code.look_up(sender, SCRATCH);
    code.jump_if(R0, Equal, 0, &mut done);
    code.set(SENDER, R0);
    let (kind, flags, verdict) = match stage {
        Stage::Lookup => {
            match_lookup(&mut code, ip, port, &mut done);
            (ProgramKind::Lookup, NO_REUSEPORT, LOOKUP_PASS)
        }
        Stage::Ingress => {
            match_packet(&mut code, ip, port, &mut done);
            (ProgramKind::Classifier, 0, TCX_NEXT)
        }
    };
    code.store_constant(U64, SCRATCH, 0);
    code.look_up(sockets, SCRATCH);
    code.jump_if(R0, Equal, 0, &mut done);
    code.set(R7, R0);
    code.set(R1, CONTEXT);
    code.set(R2, R7);
    code.set(R3, flags);
    code.call(Helper::AssignSocket);
    code.set(R8, R0);
    code.set(R1, R7);
    code.call(Helper::ReleaseSocket);
    code.jump_if(R8, Differs, 0, &mut done);
    counter::raise(&mut code, count);
    code.place(done);
    code.exit(verdict);
    (kind, code)
}

/// Takes only an IPv4 group or IPv6's loopback address, for which no other host can cause a look-up.
/// In the other family the port may be somebody else's.
fn match_lookup(code: &mut Assembler, ip: &IpLayout, port: u16, other: &mut Label) {
    let (family, source, destination, [mask, prefix]) = match ip.version {
        4 => (libc::AF_INET, LOOKUP_SOURCE_IPV4, LOOKUP_IPV4, [0xf0, 0xe0]),
        _ => (libc::AF_INET6, LOOKUP_SOURCE_IPV6, LOOKUP_IPV6, [0xff, 0]),
    };
    let fields = [
        (LOOKUP_FAMILY, family),
        (LOOKUP_PROTOCOL, libc::IPPROTO_UDP),
        (LOOKUP_PORT, i32::from(port)),
    ];
    for (field, value) in fields {
        code.load(U32, R1, field);
        code.jump_if(R1, Differs, value, other);
    }
    code.load(U32, R1, destination);
    code.mask(R1, i32::from_ne_bytes([mask, 0, 0, 0]));
    code.jump_if(R1, Differs, i32::from_ne_bytes([prefix, 0, 0, 0]), other);
    match_sender(
        code,
        ip,
        [source, LOOKUP_SOURCE_PORT],
        other,
        |code, width, offset, _| {
            code.load(width, R1, (CONTEXT, offset));
        },
    );
}

fn match_packet(code: &mut Assembler, ip: &IpLayout, port: u16, other: &mut Label) {
    let fields = [
        (IP - 2, U16, i32::from((ip.ethertype as u16).to_be())),
        (ip.plain.0, U8, i32::from(ip.plain.1)),
        (ip.protocol, U8, libc::IPPROTO_UDP),
        (ip.end + 2, U16, i32::from(port.to_be())),
    ];
    for (offset, width, value) in fields {
        load_from_packet(code, width, offset, other);
        code.jump_if(R1, Differs, value, other);
    }
    match_sender(code, ip, [ip.source, ip.end], other, load_from_packet);
}

/// `load` brings the field at an offset to `R1`.
fn match_sender(
    code: &mut Assembler,
    ip: &IpLayout,
    [address, port]: [i16; 2],
    other: &mut Label,
    load: impl Fn(&mut Assembler, Width, i16, &mut Label),
) {
    let parts = (0..ip.address_len).step_by(4).map(|at| (U32, address + at));
    for (word, (width, offset)) in (0..).zip([(U16, port)].into_iter().chain(parts)) {
        load(code, width, offset, other);
        code.load(U64, R2, (SENDER, 8 * word));
        code.jump_if(R1, Differs, R2, other);
    }
}

/// Into `R1`. Four bytes have to be there.
fn load_from_packet(code: &mut Assembler, width: Width, offset: i16, too_short: &mut Label) {
    code.set(R1, CONTEXT);
    code.set(R2, i32::from(offset));
    code.set_address(R3, SCRATCH);
    code.set(R4, 4);
    code.call(Helper::LoadPacketBytes);
    code.jump_if(R0, Differs, 0, too_short);
    code.load(width, R1, SCRATCH);
}

/// Counts the datagrams for the port that the host's rules have let in: a raw socket gets its copy
/// after netfilter, just before UDP does. The socket's own queue cannot show that while it is read.
struct Witness {
    _socket: PrivateFd,
    admitted: Counter,
}

impl Witness {
    fn open(ip: &IpLayout, port: u16) -> Result<Self> {
        // Only IPv4 shows a raw socket the IP header.
        let (family, udp) = match ip.version {
            4 => (AddressFamily::INET, ip.end - IP),
            _ => (AddressFamily::INET6, 0),
        };
        let socket = PrivateFd::socket(family, SocketType::RAW, Some(ipproto::UDP))?;
        let admitted = Counter::of_matching_input(&socket, |code, other| {
            code.set(CONTEXT, R1);
            load_from_packet(code, U16, udp + 2, other);
            code.jump_if(R1, Differs, i32::from(port.to_be()), other);
        })?;
        Ok(Self {
            _socket: socket,
            admitted,
        })
    }
}
