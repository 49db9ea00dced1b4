//! The tracked UDP flows that await their first answer. That makes a flow `established`, which rules
//! may treat differently. They may also drop the answer, so only the flow's entry tells of it.

use std::sync::Mutex;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::guardian::Tuple;
use crate::sys::clock::Moment;
use crate::sys::filters::conntrack;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

/// A busy flow renews its pass, and is entered again, well within this time.
const LIFETIME: Duration = Duration::from_secs(3);
/// Asking gets at most this share of the time.
const SHARE: u32 = 50;

static UNANSWERED: PerProcess<Mutex<Unanswered>> = PerProcess::new();

#[derive(Default)]
struct Unanswered {
    /// Each until that time.
    flows: FxHashMap<Tuple, Moment>,
    next_look: Moment,
}

/// It takes CAP_NET_ADMIN.
pub(super) fn expect_answer(tuple: Tuple, now: Moment) {
    if !tuple.ends().iter().any(|end| end.ip().is_multicast()) {
        lock(UNANSWERED.get()).flows.insert(tuple, now + LIFETIME);
    }
}

pub fn expects_answers() -> bool {
    !lock(UNANSWERED.get()).flows.is_empty()
}

/// For the service thread. Gives the flows that have had their answer since the last call.
pub fn take_answered() -> FxHashSet<Tuple> {
    let (now, mut unanswered) = (Moment::now(), lock(UNANSWERED.get()));
    if now < unanswered.next_look {
        return FxHashSet::default();
    }
    unanswered.flows.retain(|_, until| now < *until);
    let mut flows = FxHashSet::from_iter(unanswered.flows.keys().copied());
    drop(unanswered);
    flows.retain(|tuple| conntrack::is_answered(tuple.protocol(), tuple.ends()) == Ok(true));
    let mut unanswered = lock(UNANSWERED.get());
    unanswered.flows.retain(|tuple, _| !flows.contains(tuple));
    unanswered.next_look = now + SHARE * now.elapsed();
    flows
}
