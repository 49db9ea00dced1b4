//! The program's calls, as the hooks pass them on.
//!
//! A send or a receive takes the [`fast_path`] on a steady ring, the [`passthrough`] on the kernel,
//! and otherwise the [`slow_path`].

pub mod callbacks;
pub mod control;
pub mod credentials;
pub mod descriptors;
pub mod duties;
pub mod extras;
pub mod fast_path;
pub mod fork;
pub mod guest;
pub mod io_uring;
pub mod lifecycle;
pub mod passing;
pub mod passthrough;
pub mod poll;
pub mod process;
pub mod select;
pub mod slow_path;
