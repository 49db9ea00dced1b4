//! A [`Nic`] as the ring core's device: its frames, checked and turned into datagrams and
//! segments.

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use crate::proto::tcp::{Micros, Segment, complete_checksum, parse_segment};
use crate::proto::{FlowKey, FrameError, Framing, Protocol, parse_frame};
use crate::ring::nic::device::{Frame, Frames, Nic, RuleId};
use crate::ring::{BATCH, Batch, Completion, Device, DropCause, FlowTag};
use crate::shm::datagram::Envelope;
use crate::stats::Reason;
use crate::sys::raw_ip::Injector;
use crate::sys::{Errno, Result, clock, program_heap};
use crate::{capture, guardian};

/// A receive buffer. The device has it back only once this has been dropped.
pub struct Arrival {
    pub content: Content,
    buffer: u64,
}

// SAFETY: the pointers are into the device's memory, and go wherever the device does.
unsafe impl Send for Arrival {}

pub enum Content {
    Datagram(DatagramArrival),
    Segment(SegmentArrival),
}

pub struct DatagramArrival {
    pub envelope: Envelope,
    pub payload: *const u8,
    frame: *const [u8],
}

pub struct SegmentArrival {
    /// Not really static: it is lent out only for as long as this lasts.
    segment: Segment<'static>,
    frame: &'static [u8],
    pub time: Micros,
}

impl SegmentArrival {
    #[inline]
    pub fn segment(&self) -> &Segment<'_> {
        &self.segment
    }

    #[inline]
    pub fn frame(&self) -> &[u8] {
        self.frame
    }
}

pub struct Port {
    pub nic: Box<dyn Nic>,
    framing: Framing,
    pub injector: Injector,
    rules: FxHashMap<FlowKey, RuleId>,
    /// Whether changing a rule calls the program's allocator, as libibverbs does.
    uses_program_heap: bool,
    /// Rules that could not be removed when they were lifted. Their frames are passed on.
    overdue: Vec<RuleId>,
    /// Why the last rule was refused.
    pub refusal: Reason,
    /// When the last batch with a TCP segment was taken.
    pub time: Micros,
    spent: ArrayVec<u64, BATCH>,
}

impl Port {
    pub fn new(
        nic: Box<dyn Nic>,
        framing: Framing,
        injector: Injector,
        uses_program_heap: bool,
    ) -> Self {
        Self {
            nic,
            framing,
            injector,
            rules: FxHashMap::default(),
            uses_program_heap,
            overdue: Vec::new(),
            refusal: Reason::RuleRefused,
            time: 0,
            spent: ArrayVec::new(),
        }
    }

    /// Sends the key's frames to the kernel again, while its sinks still take those under way.
    pub fn lift_rule(&mut self, key: &FlowKey) {
        if let Some(rule) = self.rules.remove(key) {
            self.overdue.push(rule);
            self.remove_overdue();
        }
    }

    pub fn has_overdue(&self) -> bool {
        !self.overdue.is_empty()
    }

    pub fn remove_overdue(&mut self) {
        let _ = self.change_rules(|_| Ok(()));
    }

    /// Removes the overdue rules first, since one may be in the way of a new one.
    fn change_rules<T>(
        &mut self,
        change: impl FnOnce(&mut dyn Nic) -> std::result::Result<T, Reason>,
    ) -> std::result::Result<T, Reason> {
        let enter = || program_heap::try_enter().ok_or(Reason::RingStarting);
        let _presence = self.uses_program_heap.then(enter).transpose()?;
        (self.overdue.drain(..)).for_each(|rule| self.nic.remove(rule));
        change(&mut *self.nic)
    }

    /// A device's rule also matches what only the kernel can deal with, such as a first fragment.
    #[cold]
    fn pass_to_kernel(&self, frame: *const [u8]) -> bool {
        // SAFETY: the device keeps the bytes readable until it gets the buffer back.
        let packet = self.framing.open(unsafe { &*frame });
        packet.is_ok_and(|(_, packet)| self.injector.inject(packet).is_ok())
    }

    /// Gives the kernel the TCP segment in `frame`, and says whether it took it.
    #[cold]
    pub fn pass_segment(&self, frame: &[u8]) -> bool {
        self.framing.open(frame).is_ok_and(|(_, packet)| {
            let mut packet = packet.to_vec();
            complete_checksum(&mut packet);
            self.injector.inject(&packet).is_ok() || guardian::inject(&packet).is_ok()
        })
    }

    #[inline(never)]
    fn add_segment(
        &mut self,
        frame: &Frame,
        now: &mut Option<Micros>,
        batch: &mut Batch<Arrival>,
    ) -> std::result::Result<(), FrameError> {
        // SAFETY: the device keeps the bytes readable until it gets the buffer back.
        let bytes = unsafe { &*frame.bytes };
        let parsed = parse_segment(bytes, &self.framing, frame.has_verified_checksums)?;
        self.time = *now.get_or_insert_with(clock::monotonic);
        batch.push(Completion {
            tag: frame.tag,
            key: Some(FlowKey::connected(
                Protocol::Tcp,
                parsed.destination,
                parsed.source,
            )),
            payload: Arrival {
                content: Content::Segment(SegmentArrival {
                    segment: parsed.segment,
                    frame: bytes,
                    time: self.time,
                }),
                buffer: frame.buffer,
            },
        });
        Ok(())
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
                content: Content::Datagram(DatagramArrival {
                    envelope,
                    payload: payload.as_ptr(),
                    frame: frame.bytes,
                }),
                buffer: frame.buffer,
            },
        })
    }
}

impl Device for Port {
    type Rule = FlowKey;
    type Payload = Arrival;

    fn install(&mut self, key: &FlowKey, tag: FlowTag) -> Result<FlowKey> {
        let rule = self
            .change_rules(|nic| nic.install(key, tag))
            .map_err(|reason| {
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
        let mut now = None;
        for frame in &frames {
            capture::frame_received(frame);
            batch.frame_bytes += frame.bytes.len();
            let added = match self.complete(frame) {
                Ok(completion) => {
                    batch.push(completion);
                    continue;
                }
                Err(FrameError::Unsupported) => self.add_segment(frame, &mut now, batch),
                Err(error) => Err(error),
            };
            match added {
                Ok(()) => {}
                Err(FrameError::Unsupported) if self.pass_to_kernel(frame.bytes) => {
                    self.spent.push(frame.buffer);
                    batch.note_passed_on();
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
    }

    /// A frame may have matched its rule just before a give-back, or matched an overdue one.
    fn pass_on(&self, arrival: &Arrival) -> bool {
        match &arrival.content {
            Content::Segment(segment) => self.pass_segment(segment.frame),
            Content::Datagram(datagram) => {
                self.uses_program_heap && self.pass_to_kernel(datagram.frame)
            }
        }
    }

    #[inline]
    fn refill(&mut self, spent: impl Iterator<Item = Arrival>) {
        self.spent.extend(spent.map(|arrival| arrival.buffer));
        self.nic.refill(&self.spent);
        self.spent.clear();
    }
}
