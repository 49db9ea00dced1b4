//! The attachment's own hold on the queues.

use std::sync::{Arc, Mutex, Weak};

use super::socket::allows_mtu;
use crate::sys::network::{self, Monitor};
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, lock, poll};

/// How long the watching thread can outlive the queues.
const LOOK_MILLISECONDS: usize = 1000;

/// A bound socket, and its buffers.
pub struct QueueFiles {
    pub socket: Revocable,
    pub memory: Revocable,
}

pub struct Revocable(Mutex<Option<PrivateFd>>);

impl Revocable {
    pub(super) fn new(file: PrivateFd) -> Self {
        Self(Mutex::new(Some(file)))
    }

    pub fn try_clone(&self) -> Result<PrivateFd> {
        lock(&self.0).as_ref().ok_or(Errno::NODEV)?.try_clone()
    }

    fn revoke(&self) {
        // Unbinding restarts a queue, which nobody should wait for.
        let file = lock(&self.0).take();
        file.inspect(PrivateFd::close_unlocked);
    }
}

/// Starts a thread that unbinds the queues if the device's MTU outgrows their buffers. Some drivers
/// allow that, and then drop every longer frame of the host's. A process that has the queues closes
/// its ring at the same change.
pub fn unbind_when_outgrown(queues: &Arc<[QueueFiles]>, device: u32) -> Result<()> {
    let (queues, monitor) = (Arc::downgrade(queues), Monitor::open()?);
    let thread = std::thread::Builder::new().spawn(move || watch(&queues, device, &monitor));
    thread.map(drop).map_err(|_| Errno::AGAIN)
}

fn watch(queues: &Weak<[QueueFiles]>, device: u32, monitor: &Monitor) {
    let mut is_unsure = true;
    while queues.strong_count() > 0 {
        if is_unsure && let Ok(device) = network::interface(device) {
            if !allows_mtu(device.mtu) {
                log::info!("{}: the MTU has outgrown zero-copy", device.name);
                break;
            }
            is_unsure = false;
        }
        poll::await_readable(monitor.fd(), LOOK_MILLISECONDS);
        is_unsure |= monitor.drain().interfaces;
    }
    for queue in queues.upgrade().as_deref().unwrap_or_default() {
        queue.socket.revoke();
        queue.memory.revoke();
    }
}
