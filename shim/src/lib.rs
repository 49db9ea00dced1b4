//! libsockaccel.so: libc's names, routed to the core. [`table`] lists the hooks.

mod abi;
mod cancellation;
mod datagrams;
mod descriptors;
mod fast_path;
mod guest;
mod header;
mod hook;
mod io_uring;
mod neighbours;
mod process;
mod rights;
mod signals;
mod sockets;
mod table;
mod transfers;
mod vma;
mod waits;

use sockaccel_core::sys::allocator::Allocator;

#[global_allocator]
static HEAP: Allocator = Allocator;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = process::start;

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = process::exiting;
