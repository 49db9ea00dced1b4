//! Calls that may wait: they spin while that pays, then sleep in the kernel.

mod courtesy;
pub mod epoll;
mod habits;
mod linger;
mod pace;
pub mod passage;
pub mod poll;
pub mod select;
pub mod shortcut;
pub mod transfer;
mod waiter;
mod watch_list;

pub use waiter::Timeout;
