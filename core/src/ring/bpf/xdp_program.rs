//! Our XDP program. It takes plain UDP and TCP that has a steering rule, and passes all else. It
//! knows nothing of its interface, so it never has to be replaced.

use std::mem::{self, offset_of};
use std::os::fd::BorrowedFd;

use super::assembler::Register::{self, R0, R1, R2, R3, R4, R5, Stack};
use super::assembler::Test::{Above, Below, Differs, Equal, SharesBits};
use super::assembler::Width::{U8, U16, U32, U64};
use super::assembler::{Assembler, Helper, Label};
use super::headers::{IP, IPV4, IPV6, IpLayout, UDP_HEADER_LEN};
use super::layout::{Key, Record, Target};
use super::record_writer::{
    CAPACITIES, CONTEXT, LEN, RECORD, RecordWriter, TARGET, in_frame, record, target,
};
use super::{ProgramKind, load};
use crate::proto::VLAN_ID_MASK;
use crate::proto::layout::VLAN_TAG;
use crate::sys::private_fd::{PrivateFd, Registry};
use crate::sys::{Errno, Result};

const DROP: i32 = 1;
pub(super) const PASS: i32 = 2;
const REDIRECT: i32 = 4;

const CONTEXT_FRAME: (Register, i16) = (CONTEXT, 0);
const CONTEXT_FRAME_END: (Register, i16) = (CONTEXT, 4);
const CONTEXT_METADATA: (Register, i16) = (CONTEXT, 8);
const CONTEXT_INTERFACE: (Register, i16) = (CONTEXT, 12);
const CONTEXT_QUEUE: (Register, i16) = (CONTEXT, 16);

// These two last until the next call. The first is moved past a VLAN tag.
const FRAME: Register = R4;
const FRAME_END: Register = R5;

/// How far a tag has moved the ethertype.
const SHIFT: (Register, i16) = (Stack, -56);

const ETHERTYPE: i16 = 12;

/// How a frame gets into a ring buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copying {
    ByHelper,
    /// Before Linux 5.18. It takes no jumbo frames, and its pointer sums need CAP_PERFMON.
    ByLoop,
}

impl Copying {
    fn capacities(self) -> &'static [usize] {
        match self {
            Self::ByHelper => &CAPACITIES,
            Self::ByLoop => &CAPACITIES[..CAPACITIES.len() - 2],
        }
    }

    pub fn longest_frame(self) -> usize {
        self.capacities().last().copied().unwrap_or(0)
    }
}

pub struct Maps<'a> {
    pub rules: &'a PrivateFd,
    pub ring_buffers: &'a PrivateFd,
    pub sockets: &'a PrivateFd,
    pub tokens: &'a PrivateFd,
}

/// Some kernels withhold the helper for metadata. Frames on zero-copy queues then have no time.
pub fn load_with(maps: &Maps<'_>, copying: Copying) -> Result<PrivateFd> {
    match load_variant(maps, copying, stamp_metadata) {
        Err(Errno::INVAL) => load_variant(maps, copying, |_| {}),
        loaded => loaded,
    }
}

fn load_variant(maps: &Maps<'_>, copying: Copying, stamp: fn(&mut Assembler)) -> Result<PrivateFd> {
    let (mut registry, mut program) = (Registry::lock(), Program::default());
    program.build_key();
    program.find_rule(registry.borrow(maps.rules)?);
    program.check_life(registry.borrow(maps.tokens)?);
    program.check_frame();
    program.redirect(registry.borrow(maps.sockets)?, stamp);
    program.enqueue(registry.borrow(maps.ring_buffers)?, copying);
    let kind = match copying {
        Copying::ByHelper => ProgramKind::XdpWithParts,
        Copying::ByLoop => ProgramKind::Xdp,
    };
    registry.adopt(load(kind, &program.0.code.finish())?)
}

/// A place in the [`Key`] that is built on the stack.
fn key(offset: usize) -> (Register, i16) {
    (Stack, offset as i16 - size_of::<Key>() as i16)
}

fn jump_if_tcp(code: &mut Assembler, target: &mut Label) {
    code.load(U8, R1, key(offset_of!(Key, protocol)));
    code.jump_if(R1, Equal, libc::IPPROTO_TCP, target);
}

fn jump_if_untagged(code: &mut Assembler, target: &mut Label) {
    code.load(U64, R1, SHIFT);
    code.jump_if(R1, Equal, 0, target);
}

fn load_frame(code: &mut Assembler) {
    code.load(U32, FRAME, CONTEXT_FRAME);
    code.load(U32, FRAME_END, CONTEXT_FRAME_END);
}

fn require_bytes(code: &mut Assembler, from: Register, len: i16, lacking: &mut Label) {
    code.set_sum(R1, from, i32::from(len));
    code.jump_if(R1, Above, FRAME_END, lacking);
}

#[derive(Default)]
struct Program(RecordWriter);

impl Program {
    fn build_key(&mut self) {
        const VERSION_4_WITHOUT_OPTIONS: i32 = 0x45;
        const MORE_FRAGMENTS_AND_OFFSET: i32 = 0x3fff;

        let [mut untagged, mut ipv6, mut built] = Default::default();
        let RecordWriter { code, pass, .. } = &mut self.0;
        code.set(CONTEXT, R1);
        for offset in (0..size_of::<Key>()).step_by(8) {
            code.store_constant(U64, key(offset), 0);
        }
        code.store_constant(U64, SHIFT, 0);
        load_frame(code);
        require_bytes(code, FRAME, IP + 2, pass);
        code.load_big_endian_u16(R1, (FRAME, ETHERTYPE));
        code.jump_if(R1, Differs, libc::ETH_P_8021Q, &mut untagged);
        code.load_big_endian_u16(R1, (FRAME, IP));
        code.mask(R1, VLAN_ID_MASK.into());
        // The id 0 only carries a priority, and counts as no tag.
        code.store(U16, key(offset_of!(Key, vlan)), R1);
        code.store_constant(U64, SHIFT, VLAN_TAG as i32);
        code.add(FRAME, VLAN_TAG as i32);
        code.place(untagged);

        require_bytes(code, FRAME, IPV4.end + UDP_HEADER_LEN, pass);
        code.load(U8, R2, (FRAME, IP));
        code.load_big_endian_u16(R1, (FRAME, ETHERTYPE));
        code.jump_if(R1, Equal, libc::ETH_P_IPV6, &mut ipv6);
        code.jump_if(R1, Differs, libc::ETH_P_IP, pass);
        code.jump_if(R2, Differs, VERSION_4_WITHOUT_OPTIONS, pass);
        code.load_big_endian_u16(R1, (FRAME, IP + 6));
        code.jump_if(R1, SharesBits, MORE_FRAGMENTS_AND_OFFSET, pass);
        self.read_flow(&IPV4);

        let RecordWriter { code, pass, .. } = &mut self.0;
        code.jump(&mut built);
        code.place(ipv6);
        code.jump_if(R2, Below, 0x60, pass);
        code.jump_if(R2, Above, 0x6f, pass);
        require_bytes(code, FRAME, IPV6.end + UDP_HEADER_LEN, pass);
        self.read_flow(&IPV6);
        self.0.code.place(built);
    }

    fn read_flow(&mut self, ip: &IpLayout) {
        let RecordWriter { code, pass, .. } = &mut self.0;
        let mut has_ports = Label::default();
        code.load(U8, R1, (FRAME, ip.protocol));
        code.jump_if(R1, Equal, libc::IPPROTO_TCP, &mut has_ports);
        code.jump_if(R1, Differs, libc::IPPROTO_UDP, pass);
        code.place(has_ports);
        code.store(U8, key(offset_of!(Key, protocol)), R1);
        code.store_constant(U8, key(offset_of!(Key, ip_version)), ip.version);

        code.load_big_endian_u16(LEN, (FRAME, ip.length));
        code.add(LEN, i32::from(ip.counted_from));
        code.jump_if(LEN, Below, i32::from(ip.end + UDP_HEADER_LEN), pass);

        let mut copy = |in_frame: i16, len: i16, in_key: usize| {
            for done in (0..len).step_by(4) {
                code.load(U32, R1, (FRAME, in_frame + done));
                code.store(U32, key(in_key + done as usize), R1);
            }
        };
        let (source, len) = (ip.source, ip.address_len);
        copy(source, len, offset_of!(Key, remote_address));
        copy(source + len, len, offset_of!(Key, local_address));
        // The key has the two ports in the wire's order.
        copy(ip.end, 4, offset_of!(Key, remote_port));
    }

    /// Tries the 5-tuple, and then for UDP the 3-tuple.
    fn find_rule(&mut self, rules: BorrowedFd<'_>) {
        let RecordWriter { code, pass, .. } = &mut self.0;
        let mut found = Label::default();
        code.look_up(rules, key(0));
        code.jump_if(R0, Differs, 0, &mut found);
        jump_if_tcp(code, pass);
        code.store_constant(U64, key(offset_of!(Key, remote_address)), 0);
        code.store_constant(U64, key(offset_of!(Key, remote_address) + 8), 0);
        code.store_constant(U16, key(offset_of!(Key, remote_port)), 0);
        code.look_up(rules, key(0));
        code.jump_if(R0, Equal, 0, pass);
        code.place(found);
        code.set(TARGET, R0);
    }

    /// A dead process's port may be another's at once. Its connections are the guardian's to rebuild.
    fn check_life(&mut self, tokens: BorrowedFd<'_>) {
        let (RecordWriter { code, pass, .. }, mut done) = (&mut self.0, Label::default());
        jump_if_tcp(code, &mut done);
        code.look_up(tokens, target(offset_of!(Target, slot)));
        code.jump_if(R0, Equal, 0, pass);
        code.place(done);
    }

    fn check_frame(&mut self) {
        let RecordWriter { code, pass, .. } = &mut self.0;
        code.load(U32, R1, target(offset_of!(Target, longest_frame)));
        code.jump_if(R1, Below, LEN, pass);
        load_frame(code);
        require_bytes(code, FRAME, IP, pass);
        for (width, offset) in [(U32, 0), (U16, 4)] {
            code.load(width, R1, (FRAME, offset));
            code.load(width, R2, target(offset_of!(Target, mac) + offset as usize));
            code.jump_if(R1, Differs, R2, pass);
        }
    }

    /// A frame on a queue with no socket takes the ring buffer.
    fn redirect(&mut self, sockets: BorrowedFd<'_>, stamp: fn(&mut Assembler)) {
        let (code, mut shared) = (&mut self.0.code, Label::default());
        code.load(U8, R1, target(offset_of!(Target, has_queues)));
        code.jump_if(R1, Equal, 0, &mut shared);
        code.set_map(R1, sockets);
        code.load(U32, R2, CONTEXT_QUEUE);
        code.set(R3, PASS);
        code.call(Helper::RedirectMap);
        code.jump_if(R0, Differs, REDIRECT, &mut shared);
        stamp(code);
        code.exit(REDIRECT);
        code.place(shared);
    }

    fn enqueue(&mut self, ring_buffers: BorrowedFd<'_>, copying: Copying) {
        let [mut is_right_port, mut drop] = Default::default();
        self.0.find_ring_buffer(ring_buffers);
        let RecordWriter { code, no_room, .. } = &mut self.0;
        code.load(U32, R1, target(offset_of!(Target, port)));
        code.jump_if(R1, Equal, 0, &mut is_right_port);
        code.load(U32, R2, CONTEXT_INTERFACE);
        code.jump_if(R1, Differs, R2, no_room);
        code.place(is_right_port);

        self.0.write(copying.capacities(), DROP, |code, failed| {
            code.store_constant(U64, record(offset_of!(Record, cookie)), 0);
            match copying {
                Copying::ByHelper => copy_by_helper(code, failed),
                Copying::ByLoop => copy_by_loop(code, failed),
            }
            restore_addresses(code, failed);
        });

        // A parked socket must see no segment, and the peer sends it again.
        self.0.code.place(mem::take(&mut self.0.no_room));
        jump_if_tcp(&mut self.0.code, &mut drop);
        self.0.spill();
        self.0.code.place(mem::take(&mut self.0.pass));
        self.0.code.exit(PASS);
        self.0.code.place(drop);
        self.0.report(true);
        self.0.code.exit(DROP);
    }
}

/// Puts the time of arrival just before the frame, if the driver has room for metadata.
fn stamp_metadata(code: &mut Assembler) {
    const STAMP: i32 = size_of::<u64>() as i32;
    let mut done = Label::default();
    code.set(R1, CONTEXT);
    code.set(R2, -STAMP);
    code.call(Helper::AdjustMetadata);
    code.jump_if(R0, Differs, 0, &mut done);
    code.call(Helper::SteadyTime);
    code.load(U32, R2, CONTEXT_METADATA);
    code.load(U32, FRAME, CONTEXT_FRAME);
    code.set_sum(R1, R2, STAMP);
    code.jump_if(R1, Above, FRAME, &mut done);
    code.store(U64, (R2, 0), R0);
    code.place(done);
}

/// Older verifiers forget what a word of the stack holds.
fn load_shift(code: &mut Assembler, to: Register) {
    let mut untagged = Label::default();
    code.set(to, 0);
    jump_if_untagged(code, &mut untagged);
    code.set(to, VLAN_TAG as i32);
    code.place(untagged);
}

fn copy_by_helper(code: &mut Assembler, failed: &mut Label) {
    load_shift(code, R2);
    code.set(R1, CONTEXT);
    code.set_address(R3, in_frame(0));
    code.set(R4, LEN);
    code.call(Helper::LoadFrameBytes);
    code.jump_if(R0, Differs, 0, failed);
}

/// The last word may overlap the one before it.
fn copy_by_loop(code: &mut Assembler, failed: &mut Label) {
    const OFFSET: Register = R3;
    let copy_word = |code: &mut Assembler, failed: &mut Label| {
        code.set_sum(R2, FRAME, OFFSET);
        require_bytes(code, R2, 8, failed);
        code.load(U64, R0, (R2, 0));
        code.set_sum(R2, RECORD, OFFSET);
        code.store(U64, (R2, in_frame(0).1), R0);
    };
    load_frame(code);
    load_shift(code, R2);
    code.add(FRAME, R2);
    code.set_sum(OFFSET, LEN, -8);
    copy_word(code, failed);
    let mut done = Label::default();
    code.set(OFFSET, 0);
    code.repeat(|code| {
        code.set_sum(R1, OFFSET, 8);
        code.jump_if(LEN, Below, R1, &mut done);
        copy_word(code, failed);
        code.add(OFFSET, 8);
    });
    code.place(done);
}

/// A copy that began four bytes in has the tag where they belong.
fn restore_addresses(code: &mut Assembler, failed: &mut Label) {
    let mut untagged = Label::default();
    jump_if_untagged(code, &mut untagged);
    load_frame(code);
    require_bytes(code, FRAME, ETHERTYPE, failed);
    for offset in (0..ETHERTYPE).step_by(4) {
        code.load(U32, R1, (FRAME, offset));
        code.store(U32, in_frame(offset), R1);
    }
    code.place(untagged);
}
