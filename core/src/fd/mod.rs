//! The program's descriptors: which numbers we know, and the homes of what they name.

mod descriptors;
mod direction;
mod kernel_calls;
mod pool;
pub mod table;

pub use descriptors::Descriptors;
pub use direction::{Direction, EachWay};
pub use kernel_calls::{KernelCall, KernelCalls};
pub use pool::{AnyHandle, Handle, Index, Locked, Pool, Slots, Tenancy, Tenant, pause};
