//! A [`Nic`] as the ring core's device: its frames, checked and turned into datagrams.

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::{Frame, Frames, Nic, RuleId};
use crate::proto::{FlowKey, FrameError, Framing, Protocol, parse_frame};
use crate::ring::datagram::Envelope;
use crate::ring::{BATCH, Batch, Completion, Device, DropCause, FlowTag};
use crate::stats::Reason;
use crate::sys::raw_ip::Injector;
use crate::sys::{Errno, Result};

/// A datagram in a receive buffer.
pub struct Arrival {
    pub envelope: Envelope,
    pub payload: *const u8,
    buffer: u64,
}

// SAFETY: the pointer is into the device's memory, and goes wherever the device does.
unsafe impl Send for Arrival {}

pub struct Port {
    pub nic: Box<dyn Nic>,
    framing: Framing,
    pub injector: Injector,
    rules: FxHashMap<FlowKey, RuleId>,
    /// Why the last rule was refused.
    pub refusal: Reason,
    spent: ArrayVec<u64, BATCH>,
}

impl Port {
    pub fn new(nic: Box<dyn Nic>, framing: Framing, injector: Injector) -> Self {
        Self {
            nic,
            framing,
            injector,
            rules: FxHashMap::default(),
            refusal: Reason::RuleRefused,
            spent: ArrayVec::new(),
        }
    }

    /// Sends the key's frames to the kernel again, while its sinks still take those under way.
    pub fn lift_rule(&mut self, key: &FlowKey) {
        if let Some(rule) = self.rules.remove(key) {
            self.nic.remove(rule);
        }
    }

    /// A device's rule also matches what only the kernel can deal with, such as a first fragment.
    #[cold]
    fn pass_to_kernel(&self, frame: &Frame) -> bool {
        // SAFETY: the device keeps the bytes readable until it gets the buffer back.
        let packet = self.framing.open(unsafe { &*frame.bytes });
        packet.is_ok_and(|(_, packet)| self.injector.inject(packet).is_ok())
    }

    #[inline(always)]
    fn complete(&self, frame: &Frame) -> std::result::Result<Completion<Arrival>, FrameError> {
        // SAFETY: the device keeps the bytes readable until it gets the buffer back.
        let bytes = unsafe { &*frame.bytes };
        let datagram = parse_frame(bytes, &self.framing, frame.has_verified_checksums)?;
        let payload = &bytes[datagram.payload];
        let mut envelope = Envelope::new(payload.len(), datagram.ttl, datagram.tos);
        (envelope.source, envelope.destination) =
            (datagram.source.into(), datagram.destination.into());
        envelope.hardware_time = frame.hardware_time;
        Ok(Completion {
            tag: frame.tag,
            key: Some(FlowKey::new(
                Protocol::Udp,
                envelope.destination,
                envelope.source,
            )),
            payload: Arrival {
                envelope,
                payload: payload.as_ptr(),
                buffer: frame.buffer,
            },
        })
    }
}

impl Device for Port {
    type Rule = FlowKey;
    type Payload = Arrival;

    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> Result<FlowKey> {
        let rule = self.nic.install(key, tag).map_err(|reason| {
            self.refusal = reason;
            Errno::NOSPC
        })?;
        self.rules.insert(*key, rule);
        Ok(*key)
    }

    fn remove(&mut self, key: FlowKey) {
        self.lift_rule(&key);
    }

    #[inline]
    fn poll(&mut self, batch: &mut Batch<Arrival>) {
        let mut frames = Frames::new();
        self.nic.receive(&mut frames);
        for frame in &frames {
            match self.complete(frame) {
                Ok(completion) => batch.push(completion),
                Err(FrameError::Unsupported) if self.pass_to_kernel(frame) => {
                    self.spent.push(frame.buffer)
                }
                Err(error) => {
                    self.spent.push(frame.buffer);
                    batch.reject(match error {
                        FrameError::Malformed => DropCause::Malformed,
                        FrameError::Checksum => DropCause::Checksum,
                        FrameError::Foreign => DropCause::Foreign,
                        FrameError::Unsupported => DropCause::Unsupported,
                    });
                }
            }
        }
        // The ring refills only after a batch that has something in it.
        if !self.spent.is_empty() {
            self.refill(std::iter::empty());
        }
    }

    #[inline]
    fn refill(&mut self, spent: impl Iterator<Item = Arrival>) {
        self.spent.extend(spent.map(|arrival| arrival.buffer));
        self.nic.refill(&self.spent);
        self.spent.clear();
    }
}
