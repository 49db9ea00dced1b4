//! Installing a connection's steering rule, at once or ahead of the borrow.

use std::sync::Arc;

use super::slow_rules::SlowRules;
use super::{Connection, Obstacle};
use crate::guardian;
use crate::handover::Refusal;
use crate::ring::SinkId;
use crate::sys::privilege;

#[derive(Clone, Copy)]
pub struct ConnectionRule<'a>(pub &'a Arc<Connection>);

impl ConnectionRule<'_> {
    pub fn install(self) -> Result<(), Refusal> {
        let (connection, ring) = (self.0, self.0.ring());
        let sink = connection.attach()?;
        match &ring.slow_rules {
            Some(rules) if connection.early_rule() != Some(Ok(())) => {
                rules.install(&**ring, (connection.key, sink.tag()), || true)
            }
            // The ring may have been shut down since.
            Some(_) => ring.failure().map_or(Ok(()), Err),
            None => Ok(()),
        }
    }

    /// Has the service thread install a rule that is slow, and says whether that is under way. The
    /// owner is told when it is over, since segments are held from then on.
    pub fn install_ahead(self) -> Result<bool, Refusal> {
        let (connection, ring) = (self.0, self.0.ring());
        match (&ring.slow_rules, connection.early_rule()) {
            (_, Some(outcome)) => outcome.map(|()| false),
            _ if connection.sink().is_some() => {
                // A segment shows that the rule is in force, sooner than the firmware does.
                ring.poll();
                match connection.holds_segments() {
                    true => (connection.early_rule.get_or_init(|| Ok(()))).map(|()| false),
                    false => Ok(true),
                }
            }
            // The answer that the rule held back would keep the program from reading its stamps,
            // and no socket is parked with any unread.
            _ if connection.stamps_sends() => Ok(false),
            // On trust the service thread may have to ask the guardian, which does not have the socket yet.
            (Some(rules), None) if privilege::may_send_frames() && guardian::lender().is_none() => {
                // A segment through an earlier borrow's rule would pass for proof of ours, and the
                // socket would be parked with no rule at all.
                if rules.is_overdue(&connection.key) {
                    return Err(Obstacle::Starting.refusal());
                }
                ring.poll_all();
                connection.attach()?;
                let connection = Arc::downgrade(connection);
                let install = move |rules: &SlowRules| {
                    (connection.upgrade()).inspect(|it| ConnectionRule(it).install_slowly(rules));
                };
                rules.install_later(ring, Arc::new(install));
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    /// The service thread's part of [`Self::install_ahead`].
    fn install_slowly(self, rules: &SlowRules) {
        let connection = self.0;
        if let Some(tag) = connection.sink().map(SinkId::tag) {
            let is_wanted = || connection.sink().is_some();
            let outcome = rules.install(&**connection.ring(), (connection.key, tag), is_wanted);
            if let Err(Err(refusal)) = connection.early_rule.set(outcome) {
                connection.end(refusal);
            }
            connection.owner.on_event();
        }
    }
}
