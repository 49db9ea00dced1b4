//! One machine, with a view and a clock that the test sets by hand.

use std::time::Duration;

use crate::handover::{
    Action, Event, Handover, Refusal, Release, Retry, RingKind, Selector, Unread, View,
};
use crate::stats::Reason;
use crate::sys::clock::Moment;

pub fn at(milliseconds: u64) -> Moment {
    Moment::default() + Duration::from_millis(milliseconds)
}

pub const fn give_back(unread: Unread) -> Event {
    Event::GiveBack(Release::for_now(Reason::Closing, unread))
}

/// How a flow ends after [`give_back`].
pub const END: Action = Action::End(Refusal::new(Reason::Closing, Retry::Later));

pub struct Table {
    pub handover: Handover,
    pub view: View,
}

impl Table {
    pub fn attached(ring: RingKind) -> Self {
        let selector = Selector::new(0, ring == RingKind::Rdma, ring == RingKind::Nic);
        let (mut handover, view) = (Handover::new(selector), View::default());
        if ring != RingKind::Local {
            let refusal = Refusal::new(Reason::PeerNotLocal, Retry::NextRing);
            handover.on(Event::Refused(refusal), &view, at(0));
        }
        let mut table = Self { handover, view };
        table.check(&[
            (0, Event::Call, &[Action::Try(ring)]),
            (0, Event::Attached, &[Action::Drive]),
        ]);
        table
    }

    /// Each row has a time in milliseconds, an event, and the actions that it has to bring.
    #[track_caller]
    pub fn check(&mut self, rows: &[(u64, Event, &[Action])]) {
        for &(time, event, expected) in rows {
            let actions = self.handover.on(event, &self.view, at(time));
            assert_eq!(&actions[..], expected, "{event:?} at {time} ms");
        }
    }
}
