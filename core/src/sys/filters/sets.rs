//! Sets whose members change with no notice, so that the same rules come to mean something else.

use super::nfnetlink::{self, ANY_FAMILY};
use crate::sys::Result;
use crate::sys::netlink::Request;

pub fn has_unwatchable() -> Result<bool> {
    Ok(has_nftables_set()? || has_ipset()?)
}

/// One whose members time out, or that packets fill.
fn has_nftables_set() -> Result<bool> {
    const GET_SETS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETSET) as u16;
    const FLAGS: u16 = 3;
    const CHANGING: u32 = (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL) as u32;
    let mut flags = 0;
    nfnetlink::dump(&Request::new(GET_SETS, &ANY_FAMILY), |set| {
        flags |= set.value(FLAGS).map_or(0, u32::from_be_bytes)
    })?;
    Ok(flags & CHANGING != 0)
}

fn has_ipset() -> Result<bool> {
    const LIST: u16 = (libc::NFNL_SUBSYS_IPSET as u16) << 8 | 7;
    const PROTOCOL: (u16, u8) = (1, 6);
    const ONLY_NAMES: (u16, u32) = (6, 2);
    // Asking would make the kernel load the module.
    if rustix::fs::stat("/sys/module").is_ok() && rustix::fs::stat("/sys/module/ip_set").is_err() {
        return Ok(false);
    }
    let request = Request::new(LIST, &ANY_FAMILY)
        .with(PROTOCOL.0, &[PROTOCOL.1])
        .with(ONLY_NAMES.0, &ONLY_NAMES.1.to_ne_bytes());
    let mut has_any = false;
    nfnetlink::dump(&request, |_| has_any = true).map(|()| has_any)
}
