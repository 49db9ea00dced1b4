//! Rules whose verdict changes with no notice: they depend on the time, on a list, or on a BPF map.

use super::nfnetlink::{self, ANY_FAMILY};
use crate::sys::Result;
use crate::sys::netlink::{Attributes, Netlink, Request};

/// Those of iptables, on either of its back ends.
pub(super) const MATCHES: [&[u8]; 3] = [b"recent", b"time", b"bpf"];

/// It reads every rule of nftables and every tc filter.
pub fn has_any() -> Result<bool> {
    Ok(has_nftables_rule()? || has_tc_program()?)
}

fn has_nftables_rule() -> Result<bool> {
    const GET_RULES: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETRULE) as u16;
    const EXPRESSIONS: u16 = 4;
    let mut has_any = false;
    nfnetlink::dump(&Request::new(GET_RULES, &ANY_FAMILY), |rule| {
        has_any |= rule.nested(EXPRESSIONS).elements().any(is_fickle)
    })?;
    Ok(has_any)
}

fn is_fickle(expression: Attributes<'_>) -> bool {
    const NAME: u16 = 1;
    const DATA: u16 = 2;
    const META_KEY: u16 = 2;
    /// NFT_META_TIME_NS, NFT_META_TIME_DAY and NFT_META_TIME_HOUR.
    const CLOCKS: [u32; 3] = [30, 31, 32];
    let data = expression.nested(DATA);
    match expression.text(NAME) {
        Some(b"match") => data.text(NAME).is_some_and(|name| MATCHES.contains(&name)),
        Some(b"meta") => {
            (data.value(META_KEY)).is_some_and(|key| CLOCKS.contains(&u32::from_be_bytes(key)))
        }
        _ => false,
    }
}

/// The interface and the handle of each queueing discipline that somebody has added. Filters hang from those.
pub(super) fn own_queues() -> Result<Vec<[u32; 2]>> {
    let (request, mut all) = (Request::new(libc::RTM_GETQDISC, &[0u32; 5]), Vec::new());
    Netlink::open(None)?.dump(&request, |[_, interface, handle, ..]: [u32; 5], _| {
        all.extend((handle != 0).then_some([interface, handle]))
    })?;
    Ok(all)
}

/// As a classifier, or as an action.
fn has_tc_program() -> Result<bool> {
    const CLSACT: u32 = 0xffff_0000;
    const CLSACT_HOOKS: [u32; 2] = [0xffff_fff2, 0xffff_fff3];
    const KIND: &[u8] = b"bpf\0";
    let (queues, mut has_any) = (own_queues()?, false);
    let mut netlink = Netlink::open(None)?;
    for [interface, handle] in queues {
        let parents = match handle {
            CLSACT => &CLSACT_HOOKS[..],
            _ => &[handle],
        };
        for &parent in parents {
            let request = Request::new(libc::RTM_GETTFILTER, &[0, interface, 0, parent, 0]);
            netlink.dump(&request, |_: [u32; 5], filter| {
                // Each kind of filter has its actions in another place.
                let options = filter.bytes(libc::TCA_OPTIONS).unwrap_or_default();
                has_any |= filter.bytes(libc::TCA_KIND) == Some(KIND)
                    || options.chunks(KIND.len()).any(|word| word == KIND);
            })?;
        }
    }
    Ok(has_any)
}
