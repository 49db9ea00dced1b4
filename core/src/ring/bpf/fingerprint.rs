//! The hash that tells a UDP datagram from others, as a process and as a socket filter compute it.
//!
//! It covers the addresses, the IPv4 identification, the ports, the length and the payload.

use super::assembler::Register::{self, R0, R1, R2, R3, R4, R7, R8, R9, Stack};
use super::assembler::Test::{Above, Below, Differs, Equal};
use super::assembler::Width::{U32, U64};
use super::assembler::{Assembler, Helper, Label};
use super::headers::{IP, IPV4, IPV6, IpLayout, UDP_HEADER_LEN};
use super::record_writer::CONTEXT;
use super::socket_filter::{CONTEXT_ETHERTYPE, CONTEXT_LEN, load_ip, require_plain};

/// Where [`compute`] leaves it.
pub(super) const FINGERPRINT: Register = R7;
const OFFSET: Register = R8;
const FACTOR: Register = R9;

const FIRST_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
/// It is even, so each factor is odd.
const FACTOR_STEP: i32 = 0x61c8_8646;
/// Of a payload. The verifier follows each turn of the loop.
const MOST_BYTES: usize = 9216;

/// The headers' fields make the first block, with the addresses at its front.
const BLOCK: usize = 64;
const IDENTIFICATION_AT: usize = 32;
/// All of the UDP header but its checksum, which a device may have left unfinished.
const UDP_AT: usize = 40;
const UDP_BYTES: usize = 6;
const IPV4_IDENTIFICATION: i16 = IP + 4;

/// Zeros add nothing, so padding does not matter.
#[inline]
fn absorb((mut sum, mut factor): (u64, u64), bytes: &[u8]) -> (u64, u64) {
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    for word in words.iter().chain((!rest.is_empty()).then_some(&last)) {
        let word = u64::from_ne_bytes(*word);
        let mixed = (word ^ word >> 32).wrapping_mul(factor);
        sum = sum.wrapping_add(mixed ^ mixed >> 32);
        factor = factor.wrapping_add(FACTOR_STEP as u64);
    }
    (sum, factor)
}

/// Of the datagram in an IP packet, unless that has options, with which the filter leaves it alone.
pub fn of(packet: &[u8], payload: &[u8]) -> Option<u64> {
    let field = |at: i16, len: usize| packet.get((at - IP) as usize..)?.get(..len);
    let is_ipv4 = packet.first()? >> 4 == 4;
    let ip = if is_ipv4 { &IPV4 } else { &IPV6 };
    (field(ip.plain.0, 1)? == [ip.plain.1]).then_some(())?;
    let mut block = [0; BLOCK];
    let mut put = |at: usize, bytes: &[u8]| block[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, field(ip.source, 2 * ip.address_len as usize)?);
    put(UDP_AT, field(ip.end, UDP_BYTES)?);
    if is_ipv4 {
        put(IDENTIFICATION_AT, field(IPV4_IDENTIFICATION, 2)?);
    }
    let headers = absorb((0, FIRST_FACTOR), &block);
    Some(absorb(headers, &payload[..payload.len().min(MOST_BYTES)]).0)
}

fn in_block(offset: usize) -> (Register, i16) {
    (Stack, offset as i16 - BLOCK as i16)
}

/// The same for a filter's datagram. It jumps to `failed` if there is none.
pub(super) fn compute(code: &mut Assembler, failed: &mut Label) {
    let [mut is_ipv6, mut has_ip, mut done] = Default::default();
    clear_block(code);
    code.load(U32, R1, CONTEXT_ETHERTYPE);
    let ipv6 = i32::from((IPV6.ethertype as u16).to_be());
    code.jump_if(R1, Equal, ipv6, &mut is_ipv6);
    load_addresses(code, &IPV4, failed);
    let identification = in_block(IDENTIFICATION_AT);
    load_ip(code, IPV4_IDENTIFICATION, 2, identification, failed);
    code.jump(&mut has_ip);
    code.place(is_ipv6);
    load_addresses(code, &IPV6, failed);
    code.place(has_ip);
    code.set(OFFSET, 0);
    code.set(R4, UDP_BYTES as i32);
    load_bytes(code, UDP_AT, failed);

    code.set(FINGERPRINT, 0);
    code.set_wide(FACTOR, FIRST_FACTOR);
    code.set(OFFSET, i32::from(UDP_HEADER_LEN));
    code.repeat(|code| {
        let mut fits = Label::default();
        absorb_block(code);
        code.jump_if(OFFSET, Above, MOST_BYTES as i32, &mut done);
        code.load(U32, R4, CONTEXT_LEN);
        code.jump_if(R4, Below, OFFSET, &mut done);
        code.subtract(R4, OFFSET);
        code.jump_if(R4, Below, BLOCK as i32, &mut fits);
        code.set(R4, BLOCK as i32);
        code.place(fits);
        code.jump_if(R4, Below, 1, &mut done);
        clear_block(code);
        load_bytes(code, 0, failed);
        code.add(OFFSET, BLOCK as i32);
    });
    code.place(done);
}

fn load_addresses(code: &mut Assembler, ip: &IpLayout, failed: &mut Label) {
    require_plain(code, ip, in_block(0), failed);
    load_ip(code, ip.source, 2 * ip.address_len, in_block(0), failed);
}

/// `R4` bytes from [`OFFSET`] in the datagram.
fn load_bytes(code: &mut Assembler, to: usize, failed: &mut Label) {
    code.set(R1, CONTEXT);
    code.set(R2, OFFSET);
    code.set_address(R3, in_block(to));
    code.call(Helper::LoadPacketBytes);
    code.jump_if(R0, Differs, 0, failed);
}

fn clear_block(code: &mut Assembler) {
    for offset in (0..BLOCK).step_by(8) {
        code.store_constant(U64, in_block(offset), 0);
    }
}

fn absorb_block(code: &mut Assembler) {
    let fold = |code: &mut Assembler| {
        code.set(R2, R1);
        code.shift_right(R2, 32);
        code.xor(R1, R2);
    };
    for offset in (0..BLOCK).step_by(8) {
        code.load(U64, R1, in_block(offset));
        fold(code);
        code.multiply(R1, FACTOR);
        fold(code);
        code.add(FINGERPRINT, R1);
        code.add(FACTOR, FACTOR_STEP);
    }
}
