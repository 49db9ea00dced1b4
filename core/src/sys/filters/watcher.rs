//! Whether a host has any rule for packets, and when one changes.

use std::os::fd::RawFd;
use std::time::Duration;

use rustix::net::netlink::{NETFILTER, XFRM};

use super::{ipsec, legacy, sets, tcx};
use crate::sys::clock::Moment;
use crate::sys::netlink::{self, Netlink, Notices, Request};
use crate::sys::{Errno, Result};

const NFTABLES_GROUP: u32 = libc::NFNLGRP_NFTABLES as u32;
/// XFRMNLGRP_POLICY.
const POLICY_GROUP: u32 = 4;
/// Reading the legacy tables gets at most this share of the time.
const DIGEST_SHARE: u32 = 50;
const LONGEST_DIGEST_GAP: Duration = Duration::from_secs(1);
const TCX_GAP: Duration = Duration::from_secs(1);

/// It watches nftables, iptables, IPsec's policies, tc's filters and tcx programs. It interprets none.
pub struct Watcher {
    /// Anything that they hear is a change. A kernel may lack either.
    rules: Vec<Notices>,
    traffic_control: Notices,
    legacy: legacy::Tables,
    digest: Option<u64>,
    next_digest: Moment,
    xdp_interfaces: &'static [String],
    tcx: Option<u64>,
    next_tcx: Moment,
    is_open: bool,
    has_blind_spot: bool,
}

impl Watcher {
    /// Fails unless it can see all of them. The `xdp_interfaces` may have no XDP program yet.
    pub fn open(xdp_interfaces: &'static [String]) -> Result<Self> {
        // Without /proc the legacy tables would seem absent.
        rustix::fs::stat("/proc/thread-self/net")?;
        let rules = [(NETFILTER, NFTABLES_GROUP), (XFRM, POLICY_GROUP)]
            .map(|(protocol, group)| Notices::open(Some(protocol), &[group]))
            .into_iter()
            .filter(|opened| !matches!(opened, Err(Errno::PROTONOSUPPORT)))
            .collect::<Result<_>>()?;
        let traffic_control = Notices::open(None, &[libc::RTNLGRP_TC])?;
        netlink::provide(Some(NETFILTER));
        let mut legacy = legacy::Tables::default();
        netlink::provide(None);
        let (digest, tcx) = (legacy.digest()?, tcx::digest(xdp_interfaces)?);
        Ok(Self {
            is_open: !(digest.or(tcx).is_some()
                || has_chains()?
                || ipsec::is_in_use()?
                || has_own_queues()?),
            has_blind_spot: sets::has_unwatchable()?,
            rules,
            traffic_control,
            legacy,
            xdp_interfaces,
            tcx,
            next_tcx: Moment::now() + TCX_GAP,
            digest,
            next_digest: Moment::now(),
        })
    }

    /// Whether it has yet to see any rule.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether what the rules let through can change unnoticed.
    pub fn has_blind_spot(&self) -> bool {
        self.has_blind_spot
    }

    /// Readable when [`Self::look`] may find a change.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        (self.rules.iter().chain([&self.traffic_control])).map(Notices::fd)
    }

    /// Says whether any rule has changed since the last look. After a failure it is of no use.
    pub fn look(&mut self) -> Result<bool> {
        let is_filter = |kind: &Result<u16>| {
            kind.is_err() || matches!(kind, Ok(libc::RTM_NEWTFILTER | libc::RTM_DELTFILTER))
        };
        let mut has_changed = false;
        let of_rules = self.rules.iter().flat_map(Notices::drain);
        for notice in of_rules.chain(self.traffic_control.drain().filter(is_filter)) {
            match notice {
                Ok(_) | Err(Errno::NOBUFS) => has_changed = true,
                Err(error) => return Err(error),
            }
        }
        let now = Moment::now();
        if now >= self.next_digest {
            let digest = self.legacy.digest()?;
            has_changed |= std::mem::replace(&mut self.digest, digest) != digest;
            self.next_digest = now + LONGEST_DIGEST_GAP.min(DIGEST_SHARE * now.elapsed());
        }
        // After a failure, as for lack of a descriptor, the next look tries again.
        if now >= self.next_tcx
            && let Ok(tcx) = tcx::digest(self.xdp_interfaces)
        {
            has_changed |= std::mem::replace(&mut self.tcx, tcx) != tcx;
            self.next_tcx = now + TCX_GAP;
        }
        if has_changed {
            // A further change can interrupt the look, and is then noticed in its turn.
            (self.is_open, self.has_blind_spot) = (false, sets::has_unwatchable() != Ok(false));
        }
        Ok(has_changed)
    }
}

fn has_chains() -> Result<bool> {
    const GET_CHAINS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;
    let mut has_any = false;
    let dumped = Netlink::open(Some(NETFILTER)).and_then(|mut netlink| {
        netlink.dump(&Request::new(GET_CHAINS, &[0u8; 4]), |_: [u8; 4], _| {
            has_any = true
        })
    });
    sets::unless_absent(dumped).map(|()| has_any)
}

/// Filters hang from a queueing discipline that somebody has added, which gives it a handle.
fn has_own_queues() -> Result<bool> {
    let mut has_any = false;
    let request = Request::new(libc::RTM_GETQDISC, &[0u32; 5]);
    Netlink::open(None)?.dump(&request, |[_, _, handle, ..]: [u32; 5], _| {
        has_any |= handle != 0
    })?;
    Ok(has_any)
}
