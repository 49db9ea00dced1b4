use std::collections::BTreeSet;

use super::Input;
use crate::ring::MAX_RULES;
use crate::shm::mailbox::{DOORBELLS, Mailbox, WaiterSlot};
use crate::sys::mapping::Mapping;

/// Whatever it holds, a mailbox names only real tags and doorbells, once each. What was posted
/// after the last scribble is among them.
pub fn drive_mailbox(input: &[u8]) {
    let mut input = Input(input);
    let memory = Mapping::private(size_of::<Mailbox>()).unwrap();
    // SAFETY: the memory is large enough, aligned and zeroed, and a mailbox is all atomics.
    let mailbox: &Mailbox = unsafe { memory.start().cast().as_ref() };
    let (mut posted, mut asleep) = (BTreeSet::new(), BTreeSet::new());
    while !input.is_spent() {
        let mut named = BTreeSet::new();
        match input.byte() % 8 {
            0 => {
                let tags = |index| assert!(index < MAX_RULES && named.insert(index));
                mailbox.activity.drain(tags);
                assert!(std::mem::take(&mut posted).is_subset(&named));
                assert!(mailbox.activity.is_empty());
            }
            1 => {
                // The index is the partner's to choose, too.
                let index = input.pair() << (input.byte() % 64);
                mailbox.announce(index, u64::MAX, |doorbell| {
                    assert!(doorbell < DOORBELLS && named.insert(doorbell));
                });
                assert!(std::mem::take(&mut asleep).is_subset(&named));
                posted.insert(index % MAX_RULES);
            }
            2..=4 => {
                let doorbell = input.byte() * 2 % DOORBELLS;
                mailbox.add_sleeper(WaiterSlot::of(input.byte()), doorbell);
                asleep.insert(doorbell);
            }
            kind => {
                // The summary of the activity comes first.
                let word = if kind == 5 {
                    input.byte() % 16
                } else {
                    input.pair()
                };
                // SAFETY: as above.
                unsafe { input.scribble(mailbox, word) };
                posted.clear();
                asleep.clear();
            }
        }
    }
}
