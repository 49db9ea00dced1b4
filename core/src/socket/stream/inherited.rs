//! A stream's first use by a process that shares it since a fork.

use super::driver::{AnyPath, Stream};
use super::parked;
use crate::handover::Inheritance;
use crate::ring::nic;
use crate::shm::ProcessToken;
use crate::socket::holders::Holders;
use crate::sys::clock::Moment;
use crate::sys::poll::PEER_SHUT_DOWN;

impl Stream {
    #[cold]
    pub(super) fn follow_inheritance(&mut self) {
        if self.base.holding().has_joined() {
            self.heir.take_if(|heir| heir.look(&mut self.base));
            let now = Moment::now();
            let deadline = self.heir.as_ref().map(|_| now + Inheritance::LOOK_GAP);
            self.base.wake_by(deadline, now);
        }
    }

    /// Ends a borrow that this process has inherited, and says whether the kernel socket may be used.
    pub(in crate::socket) fn take_back_inherited(&self, driver: Option<ProcessToken>) -> bool {
        match &self.heir {
            Some(heir) if heir.channel.is_driven_by(driver) => heir.take_back(self.base.kernel()),
            _ => driver.is_none() && !Holders(self.base.kernel()).awaits_guardian(),
        }
    }

    /// Tells other holders whether they could write ahead of the ring's bytes, if we died now.
    pub(in crate::socket) fn follow_switch(&mut self) {
        if let AnyPath::Rdma(path) = &mut self.path
            && self.base.holding().is_shared()
        {
            let holders = Holders(self.base.kernel());
            path.is_switch_marked = match path.link.channel.transport.is_switch_unheard() {
                true => path.is_switch_marked || holders.mark_unheard_switch(),
                false => path.is_switch_marked && !holders.take_unheard_switch_mark(),
            };
        }
    }

    /// Called at a process's first use. Only the peer can replace what a dead borrower had yet to
    /// read, unless we have the flow's memory. So if that has just ended the stream, it may be dead too.
    pub(in crate::socket) fn reset_if_orphaned(&mut self) {
        let kernel = self.base.kernel();
        // Its borrower has died, with no guardian to rebuild it.
        if nic::is_possible() && parked::is_parked(kernel) {
            parked::reset(kernel);
        }
        let was_unheard = Holders(kernel).take_unheard_switch_mark();
        let may_lack_input = Holders(kernel).take_borrow_mark()
            && !(self.heir.as_ref()).is_some_and(|heir| heir.channel.is_driven_by(None))
            && !self.base.has_other_user()
            && kernel.events(PEER_SHUT_DOWN) == PEER_SHUT_DOWN
            && kernel.unread() == Ok(0);
        if was_unheard || may_lack_input {
            kernel.reset();
            self.base.report_reset();
        }
    }
}
