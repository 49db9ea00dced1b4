//! Borrowing and giving back, as state machines: events and `now` go in, and actions and a deadline
//! come out. Nothing here reads a clock or makes a system call.

#![forbid(unsafe_code)]

mod release;

pub use release::{Refusal, Retry};
