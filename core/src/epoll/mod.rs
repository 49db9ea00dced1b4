//! epoll. A set's members and a socket's registrations lie below the socket layer, and epoll_ctl
//! and epoll_wait above it.

pub mod control;
mod echo;
mod eviction;
mod hot;
pub(crate) mod inner;
mod member;
mod privacy;
mod ready_flag;
mod registration;
mod rings;
mod set;
pub mod table;
mod token;
pub mod wait;

pub use member::Outlook;
pub use registration::Registrations;
pub use set::EpollSet;
pub use table::{SET_AT, SETS};
