//! Whether a host has any rule for packets, and when one changes.

use std::os::fd::RawFd;
use std::time::Duration;

use rustix::net::netlink::NETFILTER;

use super::fickle::Dependence;
use super::nfnetlink::{self, ANY_FAMILY};
use super::notices::RuleNotices;
use super::{fickle, ipsec, legacy, sets, tcx};
use crate::sys::Result;
use crate::sys::clock::Moment;
use crate::sys::netlink::{self, Request};

/// Reading the legacy tables gets at most this share of the time.
const DIGEST_SHARE: u32 = 50;
const LONGEST_DIGEST_GAP: Duration = Duration::from_secs(1);
const SURVEY_GAP: Duration = Duration::from_secs(1);

/// It watches nftables, iptables, IPsec's policies, tc's filters and tcx programs. It interprets none.
pub struct Watcher {
    notices: RuleNotices,
    legacy: legacy::Tables,
    digest: Option<legacy::Digest>,
    next_digest: Moment,
    xdp_interfaces: &'static [String],
    tcx: Option<u64>,
    next_survey: Moment,
    is_open: bool,
    has_changing_set: bool,
    /// That of nftables and tc.
    dependence: Dependence,
    /// Reading every rule can take long, so it does not hold up the news of a change.
    has_unread_rules: bool,
}

impl Watcher {
    /// Fails unless it can see all of them. The `xdp_interfaces` may have no XDP program yet.
    pub fn open(xdp_interfaces: &'static [String]) -> Result<Self> {
        // Without /proc the legacy tables would seem absent.
        rustix::fs::stat("/proc/thread-self/net")?;
        let notices = RuleNotices::open()?;
        netlink::provide(Some(NETFILTER));
        let mut legacy = legacy::Tables::default();
        netlink::provide(None);
        let (digest, tcx) = (legacy.digest()?, tcx::digest(xdp_interfaces)?);
        let is_open = !(digest.is_some()
            || tcx.is_some()
            || has_chains()?
            || ipsec::is_in_use()?
            || !fickle::own_queues()?.is_empty());
        let watcher = Self {
            is_open,
            has_changing_set: sets::has_unwatchable()?,
            dependence: if is_open {
                Dependence::default()
            } else {
                Dependence::survey()
            },
            has_unread_rules: false,
            notices,
            legacy,
            xdp_interfaces,
            tcx,
            next_survey: Moment::now() + SURVEY_GAP,
            digest,
            next_digest: Moment::now(),
        };
        if watcher.follows_routes() {
            watcher.notices.follow_routes(true)?;
        }
        Ok(watcher)
    }

    fn follows_routes(&self) -> bool {
        self.dependence.follows_routes || self.digest.is_some_and(|it| it.dependence.follows_routes)
    }

    /// Whether it has yet to see any rule.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether what the rules let through can change unnoticed. Any tcx program may have a map.
    pub fn has_blind_spot(&self) -> bool {
        self.has_changing_set
            || self.dependence.is_fickle
            || self.tcx.is_some()
            || self
                .digest
                .is_some_and(|digest| digest.dependence.is_fickle)
    }

    /// Readable when [`Self::look`] may find a change.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.notices.descriptors()
    }

    /// Says whether any rule has changed since the last look. After a failure it is of no use.
    pub fn look(&mut self) -> Result<bool> {
        let (mut has_changed, now) = (self.notices.take()?, Moment::now());
        let followed_routes = self.follows_routes();
        self.has_unread_rules |= has_changed;
        if now >= self.next_digest {
            let digest = self.legacy.digest()?;
            has_changed |= std::mem::replace(&mut self.digest, digest) != digest;
            self.next_digest = now + LONGEST_DIGEST_GAP.min(DIGEST_SHARE * now.elapsed());
        }
        // After a failure, as for lack of a descriptor, the next look tries again.
        if now >= self.next_survey
            && let Ok(tcx) = tcx::digest(self.xdp_interfaces)
        {
            has_changed |= std::mem::replace(&mut self.tcx, tcx) != tcx;
            self.next_survey = now + SURVEY_GAP;
            if std::mem::take(&mut self.has_unread_rules) {
                let found = Dependence::survey();
                has_changed |= std::mem::replace(&mut self.dependence, found) != found;
            }
        }
        if self.follows_routes() != followed_routes {
            self.notices.follow_routes(!followed_routes)?;
        }
        if has_changed {
            // A further change can interrupt the look, and is then noticed in its turn.
            (self.is_open, self.has_changing_set) = (false, sets::has_unwatchable() != Ok(false));
        }
        Ok(has_changed)
    }
}

fn has_chains() -> Result<bool> {
    const GET_CHAINS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;
    let mut has_any = false;
    nfnetlink::dump(&Request::new(GET_CHAINS, &ANY_FAMILY), |_| has_any = true).map(|()| has_any)
}
