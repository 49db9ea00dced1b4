//! The input chooses calls on a queue or a mailbox, and what is scribbled over it between them.

#![no_main]

use sockaccel_core::fuzz_support::{drive_byte_queue, drive_datagram_queue, drive_mailbox};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&kind, rest)) = input.split_first() {
        [drive_byte_queue, drive_datagram_queue, drive_mailbox][usize::from(kind) % 3](rest);
    }
});
