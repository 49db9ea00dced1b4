//! The filter that moves a UDP socket's datagrams to a ring buffer, just before the kernel would
//! queue them. It rebuilds each one's frame.

use std::mem::{self, offset_of};
use std::os::fd::BorrowedFd;

use super::assembler::Register::{self, R0, R1, R2, R3, R4, R5, Stack};
use super::assembler::Test::{Below, Differs, Equal};
use super::assembler::Width::{U8, U16, U32, U64};
use super::assembler::{Assembler, Helper, Label};
use super::headers::{IP, IPV4, IPV6, IpLayout, UDP_HEADER_LEN};
use super::layout::{Record, SocketKey};
use super::record_writer::{
    CAPACITIES, CONTEXT, LEN, RecordWriter, SCRATCH, TARGET, in_frame, record,
};
use super::{FileArray, ProgramKind, load};
use crate::sys::Result;
use crate::sys::private_fd::{PrivateFd, Registry};

pub(super) const DROP: i32 = 0;
pub(super) const KEEP: i32 = -1;

/// From the UDP header on.
pub(super) const CONTEXT_LEN: (Register, i16) = (CONTEXT, 0);
pub(super) const CONTEXT_PACKET_TYPE: (Register, i16) = (CONTEXT, 4);
pub(super) const CONTEXT_ETHERTYPE: (Register, i16) = (CONTEXT, 16);
const CONTEXT_INTERFACE: (Register, i16) = (CONTEXT, 36);
const CONTEXT_SEGMENT_SIZE: (Register, i16) = (CONTEXT, 176);

/// A place in the [`SocketKey`] that is built on the stack.
fn key(offset: usize) -> (Register, i16) {
    (Stack, offset as i16 - size_of::<SocketKey>() as i16)
}

/// The places of the programs that a socket's filter runs.
#[derive(Clone, Copy)]
pub enum Step {
    Divert,
    /// For what that leaves to the kernel. It is there once a device gives copies.
    RepayDebts,
}

/// What sockets get. It runs the first of `programs`, which is gone once its process is. So a child
/// that holds the socket on loses nothing.
pub fn load_entry(programs: &FileArray) -> Result<PrivateFd> {
    let (mut registry, mut code) = (Registry::lock(), Assembler::default());
    continue_with(&mut code, registry.borrow(&programs.0)?, Step::Divert);
    registry.adopt(load(ProgramKind::SocketFilter, &code.finish())?)
}

/// It takes the context from `R1`, and keeps the datagram if there is no such program.
fn continue_with(code: &mut Assembler, programs: BorrowedFd<'_>, step: Step) {
    code.set_map(R2, programs);
    code.set(R3, step as i32);
    code.call(Helper::TailCall);
    code.exit(KEEP);
}

pub fn load_with(
    rules: &PrivateFd,
    ring_buffers: &FileArray,
    programs: &FileArray,
) -> Result<PrivateFd> {
    let (mut registry, mut writer) = (Registry::lock(), RecordWriter::default());
    begin_key(&mut writer);
    for ip in [&IPV4, &IPV6] {
        let mut other = Label::default();
        let RecordWriter { code, pass, .. } = &mut writer;
        let ethertype = i32::from((ip.ethertype as u16).to_be());
        code.load(U32, R1, CONTEXT_ETHERTYPE);
        code.jump_if(R1, Differs, ethertype, &mut other);
        code.store_constant(U32, key(offset_of!(SocketKey, ip_version)), ip.version);
        let destination = key(offset_of!(SocketKey, destination));
        load_ip(
            code,
            ip.source + ip.address_len,
            ip.address_len,
            destination,
            pass,
        );
        find_rule(&mut writer, registry.borrow(rules)?);
        writer.find_ring_buffer(registry.borrow(&ring_buffers.0)?);
        enqueue(&mut writer, ip, ethertype);
        writer.code.place(other);
    }
    writer.code.jump(&mut writer.pass);
    writer.code.place(mem::take(&mut writer.no_room));
    writer.spill();
    let RecordWriter { mut code, pass, .. } = writer;
    code.place(pass);
    code.set(R1, CONTEXT);
    continue_with(&mut code, registry.borrow(&programs.0)?, Step::RepayDebts);
    registry.adopt(load(ProgramKind::SocketFilter, &code.finish())?)
}

fn begin_key(RecordWriter { code, pass, .. }: &mut RecordWriter) {
    code.set(CONTEXT, R1);
    code.call(Helper::SocketCookie);
    for offset in (0..size_of::<SocketKey>()).step_by(8) {
        code.store_constant(U64, key(offset), 0);
    }
    code.store(U64, key(offset_of!(SocketKey, cookie)), R0);
    code.load(U32, R1, CONTEXT_INTERFACE);
    code.store(U32, key(offset_of!(SocketKey, interface)), R1);
    // That is how we hand a group's unread datagrams back.
    code.load(U32, R1, CONTEXT_PACKET_TYPE);
    code.jump_if(R1, Equal, i32::from(libc::PACKET_LOOPBACK), pass);
}

/// Tries the destination, and then for a group the wildcard.
fn find_rule(RecordWriter { code, pass, .. }: &mut RecordWriter, rules: BorrowedFd<'_>) {
    let mut found = Label::default();
    code.look_up(rules, key(0));
    code.jump_if(R0, Differs, 0, &mut found);
    code.load(U32, R1, CONTEXT_PACKET_TYPE);
    code.jump_if(R1, Differs, i32::from(libc::PACKET_MULTICAST), pass);
    code.store_constant(U64, key(offset_of!(SocketKey, destination)), 0);
    code.store_constant(U64, key(offset_of!(SocketKey, destination) + 8), 0);
    code.look_up(rules, key(0));
    code.jump_if(R0, Equal, 0, pass);
    code.place(found);
    code.set(TARGET, R0);
}

pub(super) fn load_ip(
    code: &mut Assembler,
    offset: i16,
    len: i16,
    to: (Register, i16),
    failed: &mut Label,
) {
    const FROM_NETWORK_HEADER: i32 = 1;
    code.set(R1, CONTEXT);
    code.set(R2, i32::from(offset - IP));
    code.set_address(R3, to);
    code.set(R4, i32::from(len));
    code.set(R5, FROM_NETWORK_HEADER);
    code.call(Helper::LoadHeaderBytes);
    code.jump_if(R0, Differs, 0, failed);
}

/// Jumps to `other` unless the UDP header follows at once. It overwrites a byte at `scratch`.
pub(super) fn require_plain(
    code: &mut Assembler,
    ip: &IpLayout,
    scratch: (Register, i16),
    other: &mut Label,
) {
    load_ip(code, ip.plain.0, 1, scratch, other);
    code.load(U8, R1, scratch);
    code.jump_if(R1, Differs, i32::from(ip.plain.1), other);
}

fn enqueue(writer: &mut RecordWriter, ip: &IpLayout, ethertype: i32) {
    let RecordWriter { code, pass, .. } = writer;
    // Without CAP_PERFMON the verifier wants it written before.
    code.store_constant(U64, SCRATCH, 0);
    require_plain(code, ip, SCRATCH, pass);
    code.load(U32, LEN, CONTEXT_LEN);
    code.jump_if(LEN, Below, i32::from(UDP_HEADER_LEN), pass);
    code.add(LEN, i32::from(ip.end));
    writer.write(&CAPACITIES, DROP, |code, failed| {
        code.load(U64, R1, key(offset_of!(SocketKey, cookie)));
        code.store(U64, record(offset_of!(Record, cookie)), R1);
        code.load(U32, R1, CONTEXT_SEGMENT_SIZE);
        code.store(U16, record(offset_of!(Record, segment_size)), R1);
        code.store_constant(U16, in_frame(6), 0);
        code.store_constant(U32, in_frame(8), 0);
        code.store_constant(U16, in_frame(12), ethertype);
        load_ip(code, IP, ip.end - IP, in_frame(IP), failed);
        // The kernel has cut off whatever followed the datagram.
        code.set_sum(R1, LEN, -i32::from(ip.counted_from));
        code.store_big_endian_u16(in_frame(ip.length), R1);
        code.set(R1, CONTEXT);
        code.set(R2, 0);
        code.set_address(R3, in_frame(ip.end));
        code.set_sum(R4, LEN, -i32::from(ip.end));
        code.call(Helper::LoadPacketBytes);
        code.jump_if(R0, Differs, 0, failed);
    });
}
