//! The groups that a UD queue pair is attached to. The device does not count, so we do.

use rustc_hash::FxHashMap;

use crate::proto::ipoib::Gid;
use crate::ring::verbs::bindings as c;
use crate::ring::verbs::library::{check, explain, undisturbed};
use crate::ring::verbs::queue_pair::QueuePair;
use crate::stats::Reason;
use crate::sys::{Errno, Result};

struct Attachment {
    lid: u16,
    members: usize,
}

/// Every method takes the same queue pair.
pub struct Groups {
    attached: FxHashMap<Gid, Attachment>,
    limit: usize,
}

impl Groups {
    pub fn new(device: &c::ibv_device_attr) -> Self {
        let limit = device.max_mcast_grp.min(device.max_total_mcast_qp_attach);
        Self {
            attached: FxHashMap::default(),
            limit: limit.try_into().unwrap_or(0),
        }
    }

    /// Attaches at the first member. A refusal changes nothing.
    pub fn join(&mut self, pair: &QueuePair, gid: Gid, lid: u16) -> Result<(), Reason> {
        if let Some(attachment) = self.attached.get_mut(&gid) {
            attachment.members += 1;
            return Ok(());
        }
        if self.attached.len() >= self.limit {
            return Err(Reason::RuleRefused);
        }
        // The limit is the whole device's, so others may have used it up.
        match call(pair.context.library.ibv_attach_mcast, pair, gid, lid) {
            Ok(()) => {}
            Err(Errno::NOMEM | Errno::NOSPC) => return Err(Reason::RuleRefused),
            Err(error) => return Err(explain("attach to a group")(error).into()),
        }
        self.attached.insert(gid, Attachment { lid, members: 1 });
        Ok(())
    }

    /// Detaches after the last member.
    pub fn leave(&mut self, pair: &QueuePair, gid: Gid) -> Result<()> {
        let Some(attachment) = self.attached.get_mut(&gid) else {
            return Ok(());
        };
        attachment.members -= 1;
        if attachment.members > 0 {
            return Ok(());
        }
        let lid = attachment.lid;
        self.attached.remove(&gid);
        call(pair.context.library.ibv_detach_mcast, pair, gid, lid)
    }

    /// An attached queue pair cannot be destroyed.
    pub fn clear(&mut self, pair: &QueuePair) {
        for (gid, Attachment { lid, .. }) in self.attached.drain() {
            let _ = call(pair.context.library.ibv_detach_mcast, pair, gid, lid);
        }
    }
}

fn call(verb: c::ibv_attach_mcast, pair: &QueuePair, gid: Gid, lid: u16) -> Result<()> {
    pair.context.follow_descriptors();
    // SAFETY: the queue pair is alive.
    undisturbed(|| check(unsafe { verb(pair.as_ptr(), &c::ibv_gid { raw: gid }, lid) }))
}
