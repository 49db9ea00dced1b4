//! What the guardian tells the partner about a flow of a process that has died. It does no I/O, and
//! trusts nothing in the queues.

use std::collections::VecDeque;
use std::ops::Range;

use super::flow::{OURS, THEIRS};
use super::message::{LONGEST_RESCUE, Opcode, Tag};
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

/// Appends messages for the control connection. Without the last, the partner gets a reset.
pub fn write_last_words(queues: &Queues, tag: Tag, outbox: &mut VecDeque<u8>) {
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
        let has_unseen_bytes = outgoing.has_unseen_bytes().into();
        let words = [rest.end, incoming.head(), has_unseen_bytes];
        Opcode::Died.append(outbox, tag, &words, &[]);
    }
}
