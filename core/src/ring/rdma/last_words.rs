//! What the guardian tells the partner about a flow of a process that has died. It does no I/O, and
//! trusts nothing in the queues.

use std::collections::VecDeque;
use std::ops::Range;

use super::flow::{OURS, THEIRS};
use super::message::{HAS_UNSEEN_BYTES, IS_UNCOUNTED, LONGEST_RESCUE, Opcode, Tag};
use crate::shm::queue::Cursors;
use crate::shm::queues::Queues;

/// The ring's bytes that the partner may lack. They end where the kernel socket takes over, which
/// nobody knows if the process died while it was writing them there.
fn unread_bytes(queues: &Queues) -> Option<Range<u64>> {
    let outgoing = queues.cursors(OURS);
    let (head, tail) = (outgoing.head(), outgoing.tail());
    match tail.checked_sub(head)? {
        unread if unread > queues.capacity() as u64 => None,
        unread if unread == 0 || !outgoing.is_frozen() => Some(head..tail),
        _ => (!outgoing.is_being_taken_back()).then_some(head..head),
    }
}

/// What is known of bytes that went round the ring.
fn unseen_bytes(outgoing: &Cursors, kernel_total: Option<u64>) -> u64 {
    match kernel_total {
        // The take-back has looked for them, or the ring has none to get out of order with.
        _ if outgoing.is_frozen() || outgoing.tail() == 0 => outgoing.has_unseen_bytes().into(),
        None => IS_UNCOUNTED,
        total if total == outgoing.kernel_total() => 0,
        Some(_) => IS_UNCOUNTED | HAS_UNSEEN_BYTES,
    }
}

/// Appends messages for the control connection. Without the last, the partner gets a reset.
/// `kernel_total` is what had been written to the flow's socket at some time after the death.
pub fn write_last_words(
    queues: &Queues,
    tag: Tag,
    kernel_total: Option<u64>,
    outbox: &mut VecDeque<u8>,
) {
    let (outgoing, incoming) = (queues.cursors(OURS), queues.cursors(THEIRS));
    let Some(mut rest) = unread_bytes(queues) else {
        return;
    };
    if let Some(kernel_bytes) = outgoing.kernel_bytes() {
        Opcode::Reopen.append(outbox, tag, &[kernel_bytes], &[]);
    }
    while !rest.is_empty() {
        let len = LONGEST_RESCUE.min((rest.end - rest.start) as usize);
        let bytes = queues.to_vec(OURS, rest.start, len);
        Opcode::Rescue.append(outbox, tag, &[rest.start], &bytes);
        rest.start += bytes.len() as u64;
    }
    // Input that was moved out of the queue died unread, though the head has passed it.
    if !incoming.is_kept() {
        let words = [
            rest.end,
            incoming.head(),
            unseen_bytes(outgoing, kernel_total),
        ];
        Opcode::Died.append(outbox, tag, &words, &[]);
    }
}
