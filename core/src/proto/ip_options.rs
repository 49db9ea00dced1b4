//! IPv4 options and IPv6 extension headers. Those that leave delivery as it is are stepped over.

use std::mem;

use super::FrameError::{self, Malformed, Unsupported};

mod v4 {
    pub const END: u8 = 0;
    pub const NO_OPERATION: u8 = 1;
    pub const RECORD_ROUTE: u8 = 7;
    pub const TIMESTAMP: u8 = 68;
    pub const LOOSE_ROUTE: u8 = 131;
    pub const SECURITY_LABEL: u8 = 134;
    pub const STRICT_ROUTE: u8 = 137;
    pub const ROUTER_ALERT: u8 = 148;
}

mod v6 {
    pub const HOP_BY_HOP: u8 = 0;
    pub const DESTINATION_OPTIONS: u8 = 60;

    pub const PAD_ONE: u8 = 0;
    pub const PAD: u8 = 1;
    pub const ROUTER_ALERT: u8 = 5;
    pub const SECURITY_LABEL: u8 = 7;
    pub const TELEMETRY: u8 = 49;
    /// From here on, a host that does not know an option must discard the packet.
    pub const FIRST_MANDATORY: u8 = 64;

    /// One hop-by-hop header and two of destination options, as in RFC 8200.
    pub const MOST_HEADERS: usize = 3;
    /// Linux's limits for one header.
    pub const MOST_OPTIONS: usize = 8;
    pub const LONGEST_PADDING: usize = 7;
}

#[cold]
pub(super) fn check_ipv4_options(mut options: &[u8]) -> Result<(), FrameError> {
    let (mut has_route, mut has_timestamp) = (false, false);
    loop {
        let len = match *options {
            [] | [v4::END, ..] => return Ok(()),
            [v4::NO_OPERATION, ..] => 1,
            [_, len @ 2..=u8::MAX, ..] => len.into(),
            _ => return Err(Malformed),
        };
        let (option, rest) = options.split_at_checked(len).ok_or(Malformed)?;
        let is_sound = match option[0] {
            v4::LOOSE_ROUTE | v4::STRICT_ROUTE | v4::SECURITY_LABEL => return Err(Unsupported),
            v4::RECORD_ROUTE => !mem::replace(&mut has_route, true) && is_sound_route(option),
            v4::TIMESTAMP => !mem::replace(&mut has_timestamp, true) && is_sound_timestamp(option),
            v4::ROUTER_ALERT => len >= 4,
            _ => true,
        };
        if !is_sound {
            return Err(Malformed);
        }
        options = rest;
    }
}

/// The pointer counts from 1, and is at a whole free entry or past the end.
fn is_sound_route(option: &[u8]) -> bool {
    matches!(*option, [_, len, pointer @ 4..=u8::MAX, ..] if pointer > len || len - pointer >= 3)
}

fn is_sound_timestamp(option: &[u8]) -> bool {
    const WITH_ADDRESSES: u8 = 1;
    const PRESPECIFIED: u8 = 3;
    let [_, len, pointer @ 5..=u8::MAX, flags, ..] = *option else {
        return false;
    };
    let (overflows, layout) = (flags >> 4, flags & 0xf);
    match layout {
        _ if pointer > len => layout == PRESPECIFIED || overflows < 15,
        WITH_ADDRESSES | PRESPECIFIED => len - pointer >= 7,
        _ => len - pointer >= 3,
    }
}

/// The length of the headers between IPv6's and the protocol's. `next` names the first in `payload`.
#[cold]
pub(super) fn ipv6_extensions_len(
    mut next: u8,
    payload: &[u8],
    protocol: u8,
) -> Result<usize, FrameError> {
    let mut skipped = 0;
    for _ in 0..v6::MOST_HEADERS {
        match next {
            v6::HOP_BY_HOP if skipped > 0 => return Err(Malformed),
            v6::HOP_BY_HOP | v6::DESTINATION_OPTIONS => {}
            _ => return Err(Unsupported),
        }
        let [following, units, ref rest @ ..] = payload[skipped..] else {
            return Err(Malformed);
        };
        let len = (usize::from(units) + 1) * 8;
        check_ipv6_options(next, rest.get(..len - 2).ok_or(Malformed)?)?;
        (next, skipped) = (following, skipped + len);
        if next == protocol {
            return Ok(skipped);
        }
    }
    Err(Unsupported)
}

fn check_ipv6_options(header: u8, mut options: &[u8]) -> Result<(), FrameError> {
    let (mut padding, mut count) = (0, 0);
    loop {
        let len = match *options {
            [] => return Ok(()),
            [v6::PAD_ONE, ..] => 1,
            [_, len, ..] => usize::from(len) + 2,
            _ => return Err(Malformed),
        };
        let (option, rest) = options.split_at_checked(len).ok_or(Malformed)?;
        match *option {
            [v6::PAD_ONE] => padding += 1,
            [v6::PAD, _, ref filler @ ..] if filler.iter().all(|&byte| byte == 0) => padding += len,
            [v6::PAD, ..] => return Err(Malformed),
            [v6::ROUTER_ALERT, ..] if header == v6::HOP_BY_HOP && len != 4 => {
                return Err(Malformed);
            }
            [
                v6::SECURITY_LABEL | v6::TELEMETRY | v6::FIRST_MANDATORY..=u8::MAX,
                ..,
            ] => {
                return Err(Unsupported);
            }
            _ => (padding, count) = (0, count + 1),
        }
        if padding > v6::LONGEST_PADDING || count > v6::MOST_OPTIONS {
            return Err(Malformed);
        }
        options = rest;
    }
}
