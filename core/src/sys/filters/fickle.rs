//! Rules whose verdict changes while they stay the same.

use super::nfnetlink::{self, ANY_FAMILY};
use crate::sys::Result;
use crate::sys::netlink::{Attributes, Netlink, Request};

/// What a set of rules depends on.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Dependence {
    /// The time, a list or a BPF map, of which there is no notice.
    pub is_fickle: bool,
    /// It reads routes, or sets a mark that can choose others than we look up.
    pub follows_routes: bool,
}

impl Dependence {
    /// It reads every rule of nftables and every tc filter, and assumes the worst if it cannot.
    pub fn survey() -> Self {
        let survey = || -> Result<Self> {
            let mut found = Self::of_nftables()?;
            found.is_fickle = found.is_fickle || has_tc_program()?;
            Ok(found)
        };
        survey().unwrap_or(Self {
            is_fickle: true,
            follows_routes: false,
        })
    }

    /// Adds a match or a target of iptables, on either of its back ends.
    pub(super) fn add_extension(&mut self, is_named: impl Fn(&[u8]) -> bool) {
        let is_any = |names: &[&str]| names.iter().any(|name| is_named(name.as_bytes()));
        self.is_fickle |= is_any(&["recent", "time", "bpf"]);
        self.follows_routes |= is_any(&["rpfilter", "addrtype", "MARK", "CONNMARK"]);
    }

    fn of_nftables() -> Result<Self> {
        const GET_RULES: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETRULE) as u16;
        const EXPRESSIONS: u16 = 4;
        let mut found = Self::default();
        nfnetlink::dump(&Request::new(GET_RULES, &ANY_FAMILY), |rule| {
            (rule.nested(EXPRESSIONS).elements()).for_each(|it| found.add_expression(it))
        })?;
        Ok(found)
    }

    fn add_expression(&mut self, expression: Attributes<'_>) {
        const NAME: u16 = 1;
        const DATA: u16 = 2;
        const META_KEY: u16 = 2;
        const META_SOURCE: u16 = 3;
        const MARK: u32 = libc::NFT_META_MARK as u32;
        /// NFT_META_TIME_NS, NFT_META_TIME_DAY and NFT_META_TIME_HOUR.
        const CLOCKS: [u32; 3] = [30, 31, 32];
        let data = expression.nested(DATA);
        match expression.text(NAME) {
            Some(b"match" | b"target") => self.add_extension(|name| data.text(NAME) == Some(name)),
            Some(b"meta") => match data.value(META_KEY).map(u32::from_be_bytes) {
                Some(MARK) => self.follows_routes |= data.has(META_SOURCE),
                key => self.is_fickle |= key.is_some_and(|key| CLOCKS.contains(&key)),
            },
            Some(b"fib" | b"rt") => self.follows_routes = true,
            // Packets add to a set, or delete from it.
            Some(b"dynset") => self.is_fickle = true,
            _ => {}
        }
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
