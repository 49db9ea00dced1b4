//! Segments as the engine sees them, without addresses or checksums.

use std::ops::BitOr;

use arrayvec::ArrayVec;

use super::Micros;

pub const TCP_HEADER: usize = 20;
/// RFC 7323's limits.
pub const LARGEST_SCALE: u8 = 14;
pub const LARGEST_WINDOW: usize = 1 << 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub u8);

impl Flags {
    pub const FIN: Self = Self(0x01);
    pub const SYN: Self = Self(0x02);
    pub const RST: Self = Self(0x04);
    pub const PSH: Self = Self(0x08);
    pub const ACK: Self = Self(0x10);
    pub const URG: Self = Self(0x20);
    pub const ECE: Self = Self(0x40);
    pub const CWR: Self = Self(0x80);

    #[inline(always)]
    pub fn has_any(self, flags: Self) -> bool {
        self.0 & flags.0 != 0
    }
}

impl BitOr for Flags {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamps {
    pub value: u32,
    pub echo: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SackBlock {
    pub start: u32,
    pub end: u32,
}

/// Only three fit beside timestamps.
pub type Sacks = ArrayVec<SackBlock, 4>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub sequence: u32,
    pub acknowledgement: u32,
    pub flags: Flags,
    /// As on the wire, before scaling.
    pub window: u16,
    pub timestamps: Option<Timestamps>,
    pub sacks: Sacks,
}

/// A segment that has arrived.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segment<'a> {
    pub header: Header,
    pub has_unknown_option: bool,
    pub payload: &'a [u8],
    /// How long ago it arrived, if that is known. It is no part of the round trip.
    pub waited: Micros,
}

/// A segment to send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transmit<'a> {
    pub header: Header,
    pub payload: [&'a [u8]; 2],
}

impl Transmit<'_> {
    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.payload[0].len() + self.payload[1].len()
    }
}
