//! The part of both programs that puts a frame in a process's ring buffer.

use std::mem::offset_of;
use std::os::fd::BorrowedFd;

use super::assembler::Register::{self, R0, R1, R2, R3, R6, R7, R8, R9, Stack};
use super::assembler::Test::{Above, Differs, Equal};
use super::assembler::Width::{U8, U16, U32, U64};
use super::assembler::{Assembler, Helper, Label};
use super::layout::{IS_POLLING, LONGEST_FRAME, RING_BUFFER_BYTES, Record, Target};

pub const CONTEXT: Register = R6;
/// The rule's [`Target`], until it becomes the record.
pub const TARGET: Register = R7;
pub const RECORD: Register = R7;
const RING_BUFFER: Register = R8;
/// Of the frame.
pub const LEN: Register = R9;
/// A word of the stack. The programs have their keys above it.
pub const SCRATCH: (Register, i16) = (Stack, -64);

/// A record's size has to be a constant, so a frame gets the least of these that holds it.
pub const CAPACITIES: [usize; 8] = [96, 224, 480, 992, 1536, 4064, 9216, LONGEST_FRAME];
/// Kept for records with no frame.
const RESERVE: usize = 64 << 10;
/// A wake-up costs an interrupt. With these flags the kernel makes one only for a record at the very
/// read position, which that of a polling process never is.
const WAKE_IF_FIRST: i32 = 0;

pub fn target(offset: usize) -> (Register, i16) {
    (TARGET, offset as i16)
}

pub fn record(offset: usize) -> (Register, i16) {
    (RECORD, offset as i16)
}

pub fn in_frame(offset: i16) -> (Register, i16) {
    (RECORD, size_of::<Record>() as i16 + offset)
}

#[derive(Default)]
pub struct RecordWriter {
    pub code: Assembler,
    /// Leaves the frame to the kernel.
    pub pass: Label,
    /// The frame cannot go in the ring buffer.
    pub no_room: Label,
}

impl RecordWriter {
    pub fn find_ring_buffer(&mut self, ring_buffers: BorrowedFd<'_>) {
        let Self { code, pass, .. } = self;
        code.load(U8, R1, target(offset_of!(Target, has_spilled)));
        code.jump_if(R1, Differs, 0, pass);
        code.look_up(ring_buffers, target(offset_of!(Target, slot)));
        code.jump_if(R0, Equal, 0, pass);
        code.set(RING_BUFFER, R0);
    }

    /// Ends the program with `taken`. `fill` gets a record with the target's MAC address in its
    /// frame, writes [`LEN`] bytes there, and jumps to its label if it cannot.
    pub fn write(
        &mut self,
        capacities: &[usize],
        taken: i32,
        fill: impl Fn(&mut Assembler, &mut Label),
    ) {
        const UNREAD: i32 = 0;
        let (mut filled, mut failed) = (Label::default(), Label::default());
        self.query(UNREAD);
        // That makes it -1 for an empty buffer.
        self.code.add(R0, IS_POLLING as i32);
        self.code.add(R0, LEN);
        let most = (RING_BUFFER_BYTES - RESERVE) as i32;
        self.code.jump_if(R0, Above, most, &mut self.no_room);
        for &capacity in capacities {
            let mut longer = Label::default();
            self.code.jump_if(LEN, Above, capacity as i32, &mut longer);
            self.reserve(capacity);
            let Self { code, no_room, .. } = self;
            code.jump_if(R0, Equal, 0, no_room);
            code.load(U32, R1, target(offset_of!(Target, mac)));
            code.load(U16, R2, target(offset_of!(Target, mac) + 4));
            code.set(RECORD, R0);
            code.store(U32, in_frame(0), R1);
            code.store(U16, in_frame(4), R2);
            code.store(U32, record(offset_of!(Record, len)), LEN);
            fill(code, &mut failed);
            code.jump(&mut filled);
            code.place(longer);
        }
        self.code.jump(&mut self.no_room);

        self.code.place(failed);
        self.code.set(R1, RECORD);
        self.code.set(R2, WAKE_IF_FIRST);
        self.code.call(Helper::Discard);
        self.code.jump(&mut self.pass);

        self.code.place(filled);
        self.code.call(Helper::SteadyTime);
        self.code.store(U64, record(offset_of!(Record, time)), R0);
        self.submit();
        self.code.exit(taken);
    }

    /// Tells the process, which then has the kernel's datagrams read after those that it holds.
    pub fn spill(&mut self) {
        (self.code).store_constant(U8, target(offset_of!(Target, has_spilled)), 1);
        self.report(false);
    }

    /// If not even this fits, earlier ones are still unread.
    pub fn report(&mut self, is_lost: bool) {
        let mut done = Label::default();
        self.reserve(0);
        let code = &mut self.code;
        code.jump_if(R0, Equal, 0, &mut done);
        code.set(RECORD, R0);
        code.store_constant(U32, record(offset_of!(Record, len)), 0);
        code.store_constant(U16, record(offset_of!(Record, is_lost)), is_lost.into());
        self.submit();
        self.code.place(done);
    }

    fn reserve(&mut self, capacity: usize) {
        self.code.set(R1, RING_BUFFER);
        self.code.set(R2, (size_of::<Record>() + capacity) as i32);
        self.code.set(R3, 0);
        self.code.call(Helper::Reserve);
    }

    fn query(&mut self, what: i32) {
        self.code.set(R1, RING_BUFFER);
        self.code.set(R2, what);
        self.code.call(Helper::Query);
    }

    fn submit(&mut self) {
        self.code.set(R1, RECORD);
        self.code.set(R2, WAKE_IF_FIRST);
        self.code.call(Helper::Submit);
    }
}
