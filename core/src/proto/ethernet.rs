//! Ethernet headers and VLAN tags.

use std::net::IpAddr;

use super::{ETHERNET_HEADER, FrameError};

pub(super) const IPV4: u16 = 0x0800;
pub(super) const IPV6: u16 = 0x86dd;
pub(super) const VLAN: u16 = 0x8100;
const SERVICE_VLAN: u16 = 0x88a8;
pub const VLAN_ID_MASK: u16 = 0x0fff;

/// What the frames of one interface look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Framing {
    pub mac: [u8; 6],
    pub vlan: Option<u16>,
    /// A veth peer leaves only the pseudo-header's sum in the UDP or TCP checksum.
    pub accepts_unfinished_checksum: bool,
}

impl Framing {
    /// The ethertype of a frame that is for this interface, and what follows it.
    #[inline(always)]
    pub fn open<'a>(&self, frame: &'a [u8]) -> Result<(u16, &'a [u8]), FrameError> {
        let (header, rest) = frame
            .split_first_chunk::<ETHERNET_HEADER>()
            .ok_or(FrameError::Malformed)?;
        let is_for_a_group = header[0] & 1 != 0;
        if header[..6] != self.mac && !is_for_a_group {
            return Err(FrameError::Foreign);
        }
        match (u16::from_be_bytes([header[12], header[13]]), self.vlan) {
            (ethertype @ (IPV4 | IPV6), None) => Ok((ethertype, rest)),
            (ethertype, awaited) => Self::skip_tags(ethertype, rest, awaited),
        }
    }

    #[inline(never)]
    fn skip_tags(
        mut ethertype: u16,
        mut rest: &[u8],
        mut awaited: Option<u16>,
    ) -> Result<(u16, &[u8]), FrameError> {
        while matches!(ethertype, VLAN | SERVICE_VLAN) {
            let (tag, after) = rest.split_first_chunk::<4>().ok_or(FrameError::Malformed)?;
            let id = u16::from_be_bytes([tag[0], tag[1]]) & VLAN_ID_MASK;
            // A tag with the id 0 only carries a priority.
            if ethertype == VLAN && awaited == Some(id) {
                awaited = None;
            } else if id != 0 {
                return Err(FrameError::Foreign);
            }
            (ethertype, rest) = (u16::from_be_bytes([tag[2], tag[3]]), after);
        }
        match awaited {
            None => Ok((ethertype, rest)),
            Some(_) => Err(FrameError::Foreign),
        }
    }
}

/// Where a multicast group's frames are sent.
#[inline]
pub fn group_mac(group: IpAddr) -> [u8; 6] {
    match group.to_canonical() {
        IpAddr::V4(v4) => {
            let [_, b, c, d] = v4.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(v6) => {
            let [.., a, b, c, d] = v6.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}
