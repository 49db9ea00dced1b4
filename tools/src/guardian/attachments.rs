//! The XDP program on each device. It stays as long as the steward, since attaching and detaching
//! bounce many links.

use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::Mutex;
use sockaccel_core::ring::nic::Obstacle;
use sockaccel_core::ring::xdp::Attachment;
use sockaccel_core::sys::network::{self, Interface};

/// Locked while its device attaches, which can take seconds.
type Place = Arc<Mutex<Option<Arc<Attachment>>>>;

/// By the index of the device.
#[derive(Default)]
pub struct Attachments(DashMap<u32, Place>);

impl Attachments {
    /// Whoever comes first decides whether it has AF_XDP queues.
    pub fn on(&self, device: &Interface, wants_queues: bool) -> Result<Arc<Attachment>, Obstacle> {
        let place = Arc::clone(&self.0.entry(device.index).or_default());
        let mut place = place.lock();
        place.take_if(|attachment| !attachment.is_on(device));
        if let Some(attachment) = &*place {
            return Ok(Arc::clone(attachment));
        }
        self.forget_removed_devices();
        let attachment = Attachment::new(device, wants_queues)?;
        Ok(Arc::clone(place.insert(Arc::new(attachment))))
    }

    pub fn is_on(&self, device: &Interface) -> bool {
        let place = self.0.get(&device.index).map(|place| Arc::clone(&place));
        place.is_some_and(|place| place.lock().as_ref().is_some_and(|it| it.is_on(device)))
    }

    fn forget_removed_devices(&self) {
        if let Ok(all) = network::interfaces() {
            (self.0).retain(|&index, _| all.iter().any(|device| device.index == index));
        }
    }
}
