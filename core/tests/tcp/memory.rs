//! What a connection takes from the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use sockaccel_core::proto::tcp::{Engine, Micros, Options, Segment};

use crate::simulation::{TERMS, opened};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    static IS_EXHAUSTED: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

// SAFETY: it refuses a request or passes it to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_EXHAUSTED.get() {
            return std::ptr::null_mut();
        }
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn engine() -> Engine {
    Engine::new(TERMS, opened([0; 2], [65_535; 2]), Options::default(), 0)
}

/// Returns how many segments that took.
fn send_message(from: &mut Engine, to: &mut Engine, now: Micros) -> usize {
    assert_eq!(from.send_space(200)[0].len(), 200);
    from.commit(200, false, now);
    let mut segments = 0;
    while let Some(transmit) = from.poll_transmit(now) {
        let segment = Segment {
            header: transmit.header,
            has_unknown_option: false,
            waited: 0,
            payload: transmit.payload[0],
        };
        to.on_segment(&segment, now);
        segments += 1;
    }
    assert_eq!(to.unread_len(), 200);
    to.consume(200);
    segments + usize::from(to.wants_to_transmit())
}

#[test]
fn ping_pong_takes_little_memory_and_then_one_segment_and_no_allocation_a_message() {
    let at_first = ALLOCATED.get();
    let (mut client, mut server) = (engine(), engine());
    assert_eq!(ALLOCATED.get(), at_first);
    let mut exchange = |now| {
        send_message(&mut client, &mut server, now) + send_message(&mut server, &mut client, now)
    };
    exchange(0);
    let once_warm = ALLOCATED.get();
    assert!(size_of::<Engine>() + (once_warm - at_first) / 2 < 2048);
    assert_eq!((1..=10_000).map(exchange).sum::<usize>(), 20_000);
    assert_eq!(ALLOCATED.get(), once_warm);
}

#[test]
fn without_memory_there_is_no_room_and_a_segment_counts_as_lost() {
    let (mut client, mut server) = (engine(), engine());
    client.send_space(1);
    client.commit(1, false, 0);
    let header = client.poll_transmit(0).unwrap().header;
    let segment = Segment {
        header,
        has_unknown_option: false,
        waited: 0,
        payload: b"x",
    };
    IS_EXHAUSTED.set(true);
    let room = server.send_space(100).map(|room| room.len());
    server.on_segment(&segment, 0);
    IS_EXHAUSTED.set(false);
    assert_eq!(room, [0, 0]);
    assert_eq!(server.snapshot(0).receive_next, 0);
    server.on_segment(&segment, 0);
    assert_eq!(server.unread().concat(), b"x");
}
