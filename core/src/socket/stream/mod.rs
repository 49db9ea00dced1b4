//! TCP sockets. [`Stream`] drives a [`crate::handover::Handover`], and a path carries its bytes
//! while it is borrowed.

mod attempt;
mod driver;
mod heir;
mod history;
mod inherited;
mod meter;
mod nic;
mod paired;
mod parked;
mod path;
mod receive;
mod refill;
mod route;
mod send;
mod source;
mod state;
mod take_back;
mod traffic;
mod transit;

pub use attempt::Origin;
pub use driver::Stream;
pub use parked::is_disturbed;
pub use receive::{Receiving, receive_at_once};
pub use send::{Sending, send_at_once};
pub use source::FileSource;
