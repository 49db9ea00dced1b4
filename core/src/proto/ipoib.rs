//! IP over InfiniBand in datagram mode (RFC 4391).
//!
//! A packet's link header is an ethertype and two reserved bytes. The rest of the stack knows only
//! Ethernet, so the device turns one header into the other, in place.

use super::ETHERNET_HEADER;

/// What a receive buffer holds before the packet. It is defined only if the completion says so.
pub const GRH: usize = 40;
pub const HEADER: usize = 4;

/// How much longer a frame is than its packet.
pub const SHRINKAGE: usize = ETHERNET_HEADER - HEADER;

pub type Gid = [u8; 16];

/// A link address keeps the subnet's prefix from when it was made, which may not be today's.
pub fn is_same_port(one: &Gid, other: &Gid) -> bool {
    one[8..] == other[8..]
}

/// A link address: a byte of flags, a queue pair's number and a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub qpn: u32,
    pub gid: Gid,
}

impl From<[u8; 20]> for Address {
    fn from([_flags, a, b, c, gid @ ..]: [u8; 20]) -> Self {
        let qpn = u32::from_be_bytes([0, a, b, c]);
        Self { qpn, gid }
    }
}

impl Address {
    /// The P_Key in a broadcast address.
    pub fn partition(&self) -> u16 {
        u16::from_be_bytes([self.gid[4], self.gid[5]])
    }
}

/// The port that a received packet came from, if the buffer has a GRH and that names a group.
#[inline]
pub fn sender_to_group(buffer: &[u8]) -> Option<&[u8]> {
    let (source, destination) = buffer.get(8..GRH)?.split_at(size_of::<Gid>());
    (destination[0] == 0xff).then_some(source)
}

/// Makes a frame of what was received. One that is cut short becomes an empty one.
#[inline]
pub fn to_frame(buffer: &mut [u8], destination: [u8; 6], source: [u8; 6]) -> &mut [u8] {
    let Some(frame) = (buffer.get_mut(GRH - SHRINKAGE..)).filter(|it| it.len() >= ETHERNET_HEADER)
    else {
        return &mut [];
    };
    frame.copy_within(SHRINKAGE..SHRINKAGE + 2, 12);
    frame[..6].copy_from_slice(&destination);
    frame[6..12].copy_from_slice(&source);
    frame
}

/// Makes a packet of `frame[SHRINKAGE..]`, and returns the destination that the frame had.
#[inline]
pub fn to_packet(frame: &mut [u8]) -> Option<[u8; 6]> {
    let header = frame.first_chunk_mut::<ETHERNET_HEADER>()?;
    let ethertype = [header[12], header[13], 0, 0];
    header[SHRINKAGE..].copy_from_slice(&ethertype);
    header.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_turn_into_each_other() {
        let mut frame = [&[1; 6][..], &[2; 6], &[0x86, 0xdd], b"packet"].concat();
        let original = frame.clone();
        assert_eq!(to_packet(&mut frame), Some([1; 6]));
        assert_eq!(&frame[SHRINKAGE..], b"\x86\xdd\0\0packet");

        // A receiver ignores the reserved bytes.
        let mut buffer = [&[9; GRH][..], b"\x86\xdd\x07\x07packet"].concat();
        assert_eq!(to_frame(&mut buffer, [1; 6], [2; 6]), original);
    }

    #[test]
    fn what_is_cut_short_has_no_header() {
        for len in 0..GRH + HEADER {
            assert_eq!(to_frame(&mut vec![0; len], [1; 6], [2; 6]), [0u8; 0]);
        }
        assert_eq!(sender_to_group(&[0xff; GRH - 1]), None);
        assert_eq!(to_packet(&mut [0; ETHERNET_HEADER - 1]), None);
    }

    #[test]
    fn a_broadcast_address_holds_the_partition() {
        let mut bytes = [0; 20];
        bytes[..10].copy_from_slice(&[0x80, 0xff, 0xff, 0xff, 0xff, 0x12, 0x40, 0x1b, 0x80, 0x05]);
        let address = Address::from(bytes);
        assert_eq!((address.qpn, address.partition()), (0xff_ffff, 0x8005));
    }
}
