//! Our XDP program. It redirects plain UDP and TCP that has a steering rule, and passes all else.

use std::mem::offset_of;
use std::os::fd::BorrowedFd;

use super::assembler::Register::{self, R0, R1, R2, R3, R4, R5, R6, R7, Stack};
use super::assembler::Test::{Above, Below, Differs, Equal, SharesBits};
use super::assembler::Width::{U8, U16, U32, U64};
use super::assembler::{Assembler, Helper, Instruction, Label};
use super::rules::MapKey;

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;

const CONTEXT: Register = R6;
const CONTEXT_FRAME: (Register, i16) = (CONTEXT, 0);
const CONTEXT_FRAME_END: (Register, i16) = (CONTEXT, 4);
const CONTEXT_QUEUE: (Register, i16) = (CONTEXT, 16);

const PROTOCOL: Register = R7;

// These two last until the first call.
const FRAME: Register = R4;
const FRAME_END: Register = R5;

const ETHERTYPE: i16 = 12;
const IP: i16 = 14;
/// Also the least of a TCP header that is steered. The ring checks the rest.
const UDP_HEADER_LEN: i16 = 8;

/// Where an IP header without options has its fields, counted from the front of the frame.
struct IpLayout {
    version: i32,
    length: i16,
    /// Where the bytes that `length` counts begin.
    counted_from: i16,
    protocol: i16,
    source: i16,
    address_len: i16,
    end: i16,
}

const IPV4: IpLayout = IpLayout {
    version: 4,
    length: IP + 2,
    counted_from: IP,
    protocol: IP + 9,
    source: IP + 12,
    address_len: 4,
    end: IP + 20,
};

const IPV6: IpLayout = IpLayout {
    version: 6,
    length: IP + 4,
    counted_from: IP + 40,
    protocol: IP + 6,
    source: IP + 8,
    address_len: 16,
    end: IP + 40,
};

/// A place in the [`MapKey`] that is built on the stack.
fn key(offset: usize) -> (Register, i16) {
    (Stack, offset as i16 - size_of::<MapKey>() as i16)
}

pub fn assemble(
    mac: [u8; 6],
    largest_frame: usize,
    rules: BorrowedFd<'_>,
    sockets: BorrowedFd<'_>,
) -> Vec<Instruction> {
    let mut program = Program::default();
    program.check_ethernet(mac, largest_frame);
    program.build_key();
    program.steer(rules, sockets);

    let Program { mut code, pass } = program;
    code.place(pass);
    code.set(R0, XDP_PASS);
    code.exit();
    code.finish()
}

#[derive(Default)]
struct Program {
    code: Assembler,
    /// Leaves the frame to the kernel.
    pass: Label,
}

impl Program {
    fn require_bytes(&mut self, len: i16) {
        self.code.set_sum(R1, FRAME, i32::from(len));
        self.code.jump_if(R1, Above, FRAME_END, &mut self.pass);
    }

    fn check_ethernet(&mut self, mac: [u8; 6], largest_frame: usize) {
        self.code.set(CONTEXT, R1);
        self.code.load(U32, FRAME, CONTEXT_FRAME);
        self.code.load(U32, FRAME_END, CONTEXT_FRAME_END);
        self.require_bytes(IPV4.end + UDP_HEADER_LEN);

        let Self { code, pass } = self;
        code.set_sum(R1, FRAME, largest_frame as i32);
        code.jump_if(R1, Below, FRAME_END, pass);

        let [a, b, c, d, e, f] = mac;
        let mut for_a_group = Label::default();
        code.load(U32, R1, (FRAME, 0));
        code.jump_if(R1, SharesBits, 1, &mut for_a_group);
        code.jump_if_u32(R1, Differs, u32::from_le_bytes([a, b, c, d]), pass);
        code.load(U16, R1, (FRAME, 4));
        code.jump_if(R1, Differs, i32::from_le_bytes([e, f, 0, 0]), pass);
        code.place(for_a_group);
    }

    fn build_key(&mut self) {
        const VERSION_4_WITHOUT_OPTIONS: i32 = 0x45;
        const MORE_FRAGMENTS_AND_OFFSET: i32 = 0x3fff;

        let (mut ipv6, mut built) = (Label::default(), Label::default());
        let Self { code, pass } = self;
        for offset in (0..size_of::<MapKey>()).step_by(8) {
            code.store_constant(U64, key(offset), 0);
        }
        code.load(U8, R2, (FRAME, IP));
        code.load_big_endian_u16(R1, (FRAME, ETHERTYPE));
        code.jump_if(R1, Equal, libc::ETH_P_IPV6, &mut ipv6);
        code.jump_if(R1, Differs, libc::ETH_P_IP, pass);

        code.jump_if(R2, Differs, VERSION_4_WITHOUT_OPTIONS, pass);
        code.load_big_endian_u16(R1, (FRAME, IP + 6));
        code.jump_if(R1, SharesBits, MORE_FRAGMENTS_AND_OFFSET, pass);
        self.read_flow(&IPV4);
        self.code.jump(&mut built);

        self.code.place(ipv6);
        self.code.jump_if(R2, Below, 0x60, &mut self.pass);
        self.code.jump_if(R2, Above, 0x6f, &mut self.pass);
        self.require_bytes(IPV6.end + UDP_HEADER_LEN);
        self.read_flow(&IPV6);
        self.code.place(built);
    }

    fn read_flow(&mut self, ip: &IpLayout) {
        let Self { code, pass } = self;
        let mut has_ports = Label::default();
        code.load(U8, PROTOCOL, (FRAME, ip.protocol));
        code.jump_if(PROTOCOL, Equal, libc::IPPROTO_TCP, &mut has_ports);
        code.jump_if(PROTOCOL, Differs, libc::IPPROTO_UDP, pass);
        code.place(has_ports);
        code.store(U16, key(offset_of!(MapKey, protocol)), PROTOCOL);
        code.store_constant(U16, key(offset_of!(MapKey, ip_version)), ip.version);

        // The frame is truncated, or it is a jumbo frame of which we see only the first part.
        code.load_big_endian_u16(R2, (FRAME, ip.length));
        code.set_sum(R1, FRAME, i32::from(ip.counted_from));
        code.add(R1, R2);
        code.jump_if(R1, Above, FRAME_END, pass);

        let (source, len) = (ip.source, ip.address_len);
        self.copy(source, len, offset_of!(MapKey, remote_address));
        self.copy(source + len, len, offset_of!(MapKey, local_address));
        // The key has the two ports in the wire's order.
        self.copy(ip.end, 4, offset_of!(MapKey, remote_port));
    }

    fn copy(&mut self, in_frame: i16, len: i16, in_key: usize) {
        for done in (0..len).step_by(4) {
            self.code.load(U32, R1, (FRAME, in_frame + done));
            self.code.store(U32, key(in_key + done as usize), R1);
        }
    }

    /// Tries the 5-tuple, and then for UDP the 3-tuple.
    fn steer(&mut self, rules: BorrowedFd<'_>, sockets: BorrowedFd<'_>) {
        let Self { code, pass } = self;
        let look_up = |code: &mut Assembler| {
            code.set_map(R1, rules);
            code.set_sum(R2, Stack, i32::from(key(0).1));
            code.call(Helper::MapLookup);
        };
        let mut found = Label::default();
        look_up(code);
        code.jump_if(R0, Differs, 0, &mut found);
        code.jump_if(PROTOCOL, Equal, libc::IPPROTO_TCP, pass);
        code.store_constant(U64, key(offset_of!(MapKey, remote_address)), 0);
        code.store_constant(U64, key(offset_of!(MapKey, remote_address) + 8), 0);
        code.store_constant(U16, key(offset_of!(MapKey, remote_port)), 0);
        look_up(code);
        code.jump_if(R0, Equal, 0, pass);

        code.place(found);
        code.set_map(R1, sockets);
        code.load(U32, R2, CONTEXT_QUEUE);
        // The verdict for a queue without a socket. A dead process's connection may be half rebuilt.
        let mut chosen = Label::default();
        code.set(R3, XDP_PASS);
        code.jump_if(PROTOCOL, Differs, libc::IPPROTO_TCP, &mut chosen);
        code.set(R3, XDP_DROP);
        code.place(chosen);
        code.call(Helper::RedirectMap);
        code.exit();
    }
}
