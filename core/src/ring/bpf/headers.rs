//! Where the programs find the fields of an IP header without options, from the front of its frame.

use crate::proto::ETHERNET_HEADER;

pub const IP: i16 = ETHERNET_HEADER as i16;
/// Also the least of a TCP header that is steered. The ring checks the rest.
pub const UDP_HEADER_LEN: i16 = 8;

pub struct IpLayout {
    pub version: i32,
    pub ethertype: i32,
    pub length: i16,
    /// Where the bytes that `length` counts begin.
    pub counted_from: i16,
    pub protocol: i16,
    /// The destination follows it.
    pub source: i16,
    pub address_len: i16,
    pub end: i16,
    /// The place and value of a byte which shows that a datagram's UDP header follows at once.
    pub plain: (i16, u8),
}

pub const IPV4: IpLayout = IpLayout {
    version: 4,
    ethertype: libc::ETH_P_IP,
    length: IP + 2,
    counted_from: IP,
    protocol: IP + 9,
    source: IP + 12,
    address_len: 4,
    end: IP + 20,
    plain: (IP, 0x45),
};

pub const IPV6: IpLayout = IpLayout {
    version: 6,
    ethertype: libc::ETH_P_IPV6,
    length: IP + 4,
    counted_from: IP + 40,
    protocol: IP + 6,
    source: IP + 8,
    address_len: 16,
    end: IP + 40,
    plain: (IP + 6, libc::IPPROTO_UDP as u8),
};
