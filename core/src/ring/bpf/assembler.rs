//! As much of an eBPF assembler as our programs need.

use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::{Immutable, IntoBytes};

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A call takes its arguments from `R1` on, returns in `R0`, and spares only `R6` and up.
#[derive(Clone, Copy)]
pub enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    /// Points just past the stack.
    Stack = 10,
}

#[derive(Clone, Copy)]
pub enum Width {
    U32 = 0x00,
    U16 = 0x08,
    U8 = 0x10,
    U64 = 0x18,
}

/// Unsigned comparisons.
#[derive(Clone, Copy)]
pub enum Test {
    Equal = 0x10,
    Above = 0x20,
    SharesBits = 0x40,
    Differs = 0x50,
    Below = 0xa0,
}

#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    SteadyTime = 5,
    TailCall = 12,
    LoadPacketBytes = 26,
    SocketCookie = 46,
    RedirectMap = 51,
    AdjustMetadata = 54,
    LoadHeaderBytes = 68,
    FindTcpSocket = 84,
    ReleaseSocket = 86,
    TcpState = 96,
    AssignSocket = 124,
    Reserve = 131,
    Submit = 132,
    Discard = 133,
    Query = 134,
    /// Linux 5.18 has it.
    LoadFrameBytes = 189,
}

/// A register or a constant.
pub trait Operand {
    /// The opcode's source bit, the source register and the immediate.
    fn encode(self) -> (u8, Register, i32);
}

impl Operand for Register {
    fn encode(self) -> (u8, Register, i32) {
        (0x08, self, 0)
    }
}

impl Operand for i32 {
    fn encode(self) -> (u8, Register, i32) {
        (0, Register::R0, self)
    }
}

/// libc has only the parts that classic BPF shares.
mod opcode {
    use libc::{
        BPF_ADD, BPF_AND, BPF_JMP, BPF_LDX, BPF_MEM, BPF_MUL, BPF_RSH, BPF_ST, BPF_STX, BPF_SUB,
        BPF_XOR,
    };

    const ALU64: u32 = 0x07;

    pub const ADD: u8 = (ALU64 | BPF_ADD) as u8;
    pub const AND: u8 = (ALU64 | BPF_AND) as u8;
    pub const SUBTRACT: u8 = (ALU64 | BPF_SUB) as u8;
    pub const MULTIPLY: u8 = (ALU64 | BPF_MUL) as u8;
    pub const SHIFT_RIGHT: u8 = (ALU64 | BPF_RSH) as u8;
    pub const XOR: u8 = (ALU64 | BPF_XOR) as u8;
    pub const MOVE: u8 = 0xb7;
    pub const FROM_BIG_ENDIAN: u8 = 0xdc;
    pub const LOAD_WIDE: u8 = 0x18;
    pub const LOAD: u8 = (BPF_LDX | BPF_MEM) as u8;
    pub const STORE_CONSTANT: u8 = (BPF_ST | BPF_MEM) as u8;
    pub const STORE: u8 = (BPF_STX | BPF_MEM) as u8;
    pub const ATOMIC: u8 = 0xdb;
    pub const JUMP: u8 = BPF_JMP as u8;
    pub const CALL: u8 = 0x85;
    pub const EXIT: u8 = 0x95;
}

/// A place further down, and the jumps that lead there.
#[derive(Default)]
pub struct Label(Vec<usize>);

#[derive(Default)]
pub struct Assembler(Vec<Instruction>);

impl Assembler {
    fn emit(&mut self, opcode: u8, to: Register, from: Register, offset: i16, immediate: i32) {
        self.0.push(Instruction {
            opcode,
            registers: (from as u8) << 4 | to as u8,
            offset,
            immediate,
        });
    }

    fn operate(&mut self, opcode: u8, to: Register, operand: impl Operand) {
        let (source, from, immediate) = operand.encode();
        self.emit(opcode | source, to, from, 0, immediate);
    }

    pub fn set(&mut self, to: Register, value: impl Operand) {
        self.operate(opcode::MOVE, to, value);
    }

    pub fn set_sum(&mut self, to: Register, base: Register, addend: impl Operand) {
        self.set(to, base);
        self.add(to, addend);
    }

    pub fn add(&mut self, to: Register, addend: impl Operand) {
        self.operate(opcode::ADD, to, addend);
    }

    pub fn subtract(&mut self, from: Register, subtrahend: Register) {
        self.operate(opcode::SUBTRACT, from, subtrahend);
    }

    pub fn multiply(&mut self, to: Register, factor: Register) {
        self.operate(opcode::MULTIPLY, to, factor);
    }

    pub fn shift_right(&mut self, to: Register, bits: u32) {
        self.operate(opcode::SHIFT_RIGHT, to, bits as i32);
    }

    pub fn xor(&mut self, to: Register, bits: Register) {
        self.operate(opcode::XOR, to, bits);
    }

    pub fn mask(&mut self, to: Register, bits: i32) {
        self.operate(opcode::AND, to, bits);
    }

    pub fn set_address(&mut self, to: Register, (base, offset): (Register, i16)) {
        self.set_sum(to, base, i32::from(offset));
    }

    pub fn set_wide(&mut self, to: Register, value: u64) {
        self.emit(opcode::LOAD_WIDE, to, Register::R0, 0, value as i32);
        self.emit(0, Register::R0, Register::R0, 0, (value >> 32) as i32);
    }

    pub fn set_map(&mut self, to: Register, map: BorrowedFd<'_>) {
        // A source of 1 marks the constant as a map's descriptor. It fills two instructions.
        self.emit(opcode::LOAD_WIDE, to, Register::R1, 0, map.as_raw_fd());
        self.emit(0, Register::R0, Register::R0, 0, 0);
    }

    pub fn load(&mut self, width: Width, to: Register, (base, offset): (Register, i16)) {
        self.emit(opcode::LOAD | width as u8, to, base, offset, 0);
    }

    pub fn load_big_endian_u16(&mut self, to: Register, from: (Register, i16)) {
        self.load(Width::U16, to, from);
        self.operate(opcode::FROM_BIG_ENDIAN, to, 16);
        // Older verifiers forget a swapped value's bounds, and refuse to add it to a pointer.
        self.mask(to, 0xffff);
    }

    /// It leaves `from` swapped.
    pub fn store_big_endian_u16(&mut self, to: (Register, i16), from: Register) {
        self.operate(opcode::FROM_BIG_ENDIAN, from, 16);
        self.store(Width::U16, to, from);
    }

    pub fn store(&mut self, width: Width, (base, offset): (Register, i16), from: Register) {
        self.emit(opcode::STORE | width as u8, base, from, offset, 0);
    }

    pub fn store_constant(&mut self, width: Width, (base, offset): (Register, i16), value: i32) {
        let opcode = opcode::STORE_CONSTANT | width as u8;
        self.emit(opcode, base, Register::R0, offset, value);
    }

    /// To a word of 64 bits.
    pub fn add_atomically(&mut self, (base, offset): (Register, i16), addend: Register) {
        self.emit(opcode::ATOMIC, base, addend, offset, 0);
    }

    /// Stores `new` in a word of 64 bits if that equals `R0`, which gets its old value.
    pub fn compare_and_swap(&mut self, (base, offset): (Register, i16), new: Register) {
        const COMPARE_AND_EXCHANGE: i32 = 0xf1;
        self.emit(opcode::ATOMIC, base, new, offset, COMPARE_AND_EXCHANGE);
    }

    pub fn jump(&mut self, target: &mut Label) {
        target.0.push(self.0.len());
        self.operate(opcode::JUMP, Register::R0, 0);
    }

    pub fn jump_if(&mut self, left: Register, test: Test, right: impl Operand, target: &mut Label) {
        target.0.push(self.0.len());
        self.operate(opcode::JUMP | test as u8, left, right);
    }

    /// Repeats `body`, which has to jump out.
    pub fn repeat(&mut self, body: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        body(self);
        let back = start as i16 - self.0.len() as i16 - 1;
        self.emit(opcode::JUMP, Register::R0, Register::R0, back, 0);
    }

    pub fn place(&mut self, label: Label) {
        for jump in label.0 {
            self.0[jump].offset = (self.0.len() - jump - 1) as i16;
        }
    }

    /// Leaves the address of the value in `R0`, or 0.
    pub fn look_up(&mut self, map: BorrowedFd<'_>, key: (Register, i16)) {
        self.set_map(Register::R1, map);
        self.set_address(Register::R2, key);
        self.call(Helper::MapLookup);
    }

    pub fn call(&mut self, helper: Helper) {
        self.operate(opcode::CALL, Register::R0, helper as i32);
    }

    pub fn exit(&mut self, verdict: i32) {
        self.set(Register::R0, verdict);
        self.operate(opcode::EXIT, Register::R0, 0);
    }

    pub fn finish(self) -> Vec<Instruction> {
        self.0
    }
}
