//! Steering rules that the guardian makes for another process's queue pair, since the kernel asks
//! for CAP_NET_RAW at each one.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bindings as c;
use super::context::Context;
use super::library::{Library, explain};
use super::rules::Rules;
use crate::proto::FlowKey;
use crate::ring::nic::Obstacle;
use crate::sys::Result;
use crate::sys::network::Interface;

/// Names a queue pair among the objects of its context.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PairName {
    pub handle: u32,
    pub port: u32,
}

/// The fields are in the order in which they have to be destroyed.
pub struct ForeignRules {
    rules: Rules,
    /// The library cannot import a queue pair. For a rule it reads just the context and the handle.
    pair: c::ibv_qp,
    context: Context,
}

// SAFETY: libibverbs ties no object to a thread, and the pointers lead only to the context.
unsafe impl Send for ForeignRules {}

impl ForeignRules {
    /// `commands` is the other process's open device. The kernel checks `name`.
    pub fn import(commands: OwnedFd, name: PairName, link: &Interface) -> Result<Self, Obstacle> {
        let context =
            Context::import(Library::get()?, commands).map_err(explain("import a device"))?;
        let pair = c::ibv_qp {
            context: context.as_ptr(),
            handle: name.handle,
            // SAFETY: it holds only numbers and pointers.
            ..unsafe { MaybeUninit::zeroed().assume_init() }
        };
        Ok(Self {
            rules: Rules::new(link, name.port as u8, false),
            pair,
            context,
        })
    }

    pub fn install(&mut self, key: &FlowKey) -> Result<()> {
        // SAFETY: the stand-in names the context, which outlives the rules.
        unsafe { (self.rules).install_untagged(&self.context, &raw mut self.pair, key) }
    }

    pub fn remove(&mut self, key: &FlowKey) -> Result<()> {
        self.rules.remove(key)
    }
}
