//! How a thread waits: it spins while that pays, then sleeps in the kernel.

pub(crate) mod locked_spin;
mod payoff;
mod proxy_poll;
mod spin_budget;
pub(crate) mod thread_state;
mod waiter;
mod watch_list;
mod yield_policy;

pub use waiter::Timeout;
pub(crate) use waiter::{Awaited, Enrolment, Sleeper, conclude, wait};
pub(crate) use watch_list::WatchList;
