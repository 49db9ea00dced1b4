//! epoll. A set's members and a socket's registrations lie below the socket layer, and epoll_ctl
//! and epoll_wait above it.

pub mod control;
mod echo;
mod hot;
pub(crate) mod inner;
mod member;
mod ready_flag;
mod registration;
pub mod set;
pub mod wait;

pub use member::Outlook;
pub use registration::Registrations;
pub use set::{EpollSet, SET_AT, SETS};
