//! TCP sockets. [`Stream`] drives a [`crate::handover::Handover`], and a path carries its bytes
//! while it is borrowed.

mod admission;
mod approach;
mod attempt;
mod blueprint;
mod custody;
mod driver;
pub mod eager;
mod estate;
mod heir;
mod history;
mod inherited;
mod keepalive;
mod meter;
mod nic;
mod obedience;
mod orphan;
mod paired;
mod parked;
mod path;
mod receive;
mod refill;
mod route;
mod send;
mod settings;
mod source;
mod stand_in;
mod starved;
mod state;
mod stranded;
mod take_back;
mod timeouts;
mod traffic;
mod transit;

pub use attempt::Origin;
pub use driver::Stream;
pub use estate::Estate;
pub use keepalive::{PROBE_GAP, is_probed_with};
pub use orphan::await_orphans;
pub use parked::is_disturbed;
pub use receive::{Receiving, Report, has_report, receive_at_once};
pub use send::{Sending, send_at_once};
pub use source::FileSource;
