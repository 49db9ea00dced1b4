//! The programs that give one socket all that this host sends to a spare UDP port.

use std::os::fd::{AsRawFd, BorrowedFd};

use super::assembler::Register::{self, R0, R1, R2, R3, R4, R6, R7, R8, Stack};
use super::assembler::Test::{Differs, Equal};
use super::assembler::Width::{U8, U16, U32, U64};
use super::assembler::{Assembler, Helper, Label};
use super::counter::{self, Counter};
use super::headers::{IP, IPV4, IPV6, IpLayout};
use super::{ATTACH_TO_LOOKUP, FileArray, ProgramKind, link, load};
use crate::sys::Result;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::network::LOOPBACK_INDEX;
use crate::sys::private_fd::{PrivateFd, Registry};

const CONTEXT: Register = R6;
const SCRATCH: (Register, i16) = (Stack, -8);

// In `struct bpf_sk_lookup`. The addresses of the other family are zero.
const LOOKUP_PROTOCOL: (Register, i16) = (CONTEXT, 12);
const LOOKUP_IPV4: (Register, i16) = (CONTEXT, 40);
const LOOKUP_IPV6: (Register, i16) = (CONTEXT, 44);
const LOOKUP_PORT: (Register, i16) = (CONTEXT, 60);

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
    /// Of the datagrams that it has given to the socket.
    pub assigned: Counter,
}

impl Assigner {
    pub fn attach(socket: KernelSocket, stage: Stage, port: u16, is_ipv4: bool) -> Result<Self> {
        const TCX_INGRESS: u32 = 46;
        let (sockets, (assigned, count)) = (FileArray::of_one_socket()?, Counter::new()?);
        let program = {
            let mut registry = Registry::lock();
            let maps = [registry.borrow(&sockets.0)?, registry.borrow(&count)?];
            let (kind, code) = program(stage, if is_ipv4 { &IPV4 } else { &IPV6 }, port, maps);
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
                let link = program.with(|fd| link(fd, LOOPBACK_INDEX, TCX_INGRESS, 0))?;
                Registry::lock().adopt(link)?
            }
        };
        sockets.set_number(0, Some(socket.0))?;
        Ok(Self {
            link,
            sockets,
            assigned,
        })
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
    [sockets, count]: [BorrowedFd<'_>; 2],
) -> (ProgramKind, Assembler) {
    const NO_REUSEPORT: i32 = 2;
    const LOOKUP_PASS: i32 = 1;
    const TCX_NEXT: i32 = -1;
    let (mut code, mut done) = (Assembler::default(), Label::default());
    code.set(CONTEXT, R1);
    code.store_constant(U64, SCRATCH, 0);
    let (kind, flags, verdict) = match stage {
        Stage::Lookup => {
            match_lookup(&mut code, port, &mut done);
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

/// Takes only an IPv4 group and IPv6's loopback address, for which no other host can cause a look-up.
fn match_lookup(code: &mut Assembler, port: u16, other: &mut Label) {
    let mut matched = Label::default();
    code.load(U32, R1, LOOKUP_PROTOCOL);
    code.jump_if(R1, Differs, libc::IPPROTO_UDP, other);
    code.load(U32, R1, LOOKUP_PORT);
    code.jump_if(R1, Differs, i32::from(port), other);
    code.load(U32, R1, LOOKUP_IPV6);
    code.jump_if(R1, Differs, 0, other);
    code.load(U32, R1, LOOKUP_IPV4);
    code.jump_if(R1, Equal, 0, &mut matched);
    code.mask(R1, i32::from_ne_bytes([0xf0, 0, 0, 0]));
    code.jump_if(R1, Differs, i32::from_ne_bytes([0xe0, 0, 0, 0]), other);
    code.place(matched);
}

fn match_packet(code: &mut Assembler, ip: &IpLayout, port: u16, other: &mut Label) {
    let fields = [
        (IP - 2, U16, i32::from((ip.ethertype as u16).to_be())),
        (ip.plain.0, U8, i32::from(ip.plain.1)),
        (ip.protocol, U8, libc::IPPROTO_UDP),
        (ip.end + 2, U16, i32::from(port.to_be())),
    ];
    for (offset, width, value) in fields {
        code.set(R1, CONTEXT);
        code.set(R2, i32::from(offset));
        code.set_address(R3, SCRATCH);
        code.set(R4, 2);
        code.call(Helper::LoadPacketBytes);
        code.jump_if(R0, Differs, 0, other);
        code.load(width, R1, SCRATCH);
        code.jump_if(R1, Differs, value, other);
    }
}
