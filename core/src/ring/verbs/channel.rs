//! The channel on which a completion queue wakes a sleeper.

use std::ptr;

use super::bindings as c;
use super::context::Context;
use super::descriptor::Descriptor;
use super::library::Owned;
use crate::sys::Result;
use crate::sys::private_fd::PrivateFd;

/// The fields are in the order in which they have to be destroyed.
pub struct Channel {
    events: Descriptor,
    raw: Owned<c::ibv_comp_channel>,
}

impl Channel {
    pub fn new(context: &Context) -> Result<Self> {
        let library = context.library;
        // SAFETY: the context is open, and the descriptor is dropped before the channel.
        unsafe {
            let make = || (library.ibv_create_comp_channel)(context.as_ptr());
            let raw = Owned::new(make, library.ibv_destroy_comp_channel)?;
            Ok(Self {
                events: Descriptor::adopt_events(&raw mut (*raw.as_ptr()).fd)?,
                raw,
            })
        }
    }

    pub fn as_ptr(&self) -> *mut c::ibv_comp_channel {
        self.events.follow();
        self.raw.as_ptr()
    }

    pub fn events(&self) -> &PrivateFd {
        &self.events.fd
    }

    /// Takes the waiting events. Each is acknowledged at once, or destroying its queue would hang.
    pub fn clear(&self, context: &Context) -> Result<()> {
        let library = context.library;
        let (mut queue, mut unused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and an event names a queue that is.
        self.events.lend(|| unsafe {
            // There is at most one event for each time that the queue was armed.
            while (library.ibv_get_cq_event)(self.raw.as_ptr(), &mut queue, &mut unused) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
            Ok(())
        })
    }
}
