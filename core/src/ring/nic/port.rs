//! A [`Nic`]'s frames, checked and turned into datagrams and segments, and its rules.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use arrayvec::ArrayVec;
use rustc_hash::FxHashSet;

use super::arbiter::{Conditions, Sighting};
use super::arrival::Stamp;
use super::device::{Frame, Frames, Nic};
use super::inbox::Taker;
use crate::guardian::Tuple;
use crate::handover::Refusal;
use crate::proto::tcp::{
    Micros, Segment, TcpFrame, complete_checksum, is_plainly_tcp, parse_segment,
};
use crate::proto::{
    Datagram, FlowKey, FrameError, Framing, PlainFrame, Protocol, is_for_a_group, parse_frame,
};
use crate::ring::bpf::fingerprint;
use crate::ring::{BATCH, Batch, FlowTag, Sink, SteeringTable};
use crate::shm::datagram::Envelope;
use crate::stats::RingCounter;
use crate::sys::Errno;
use crate::sys::clock;
use crate::sys::raw_ip::Injector;
use crate::{capture, guardian};

/// What a sink is lent of a receive buffer.
pub enum Arrival<'a> {
    Datagram(&'a Envelope, &'a [u8], Taker<'a>),
    /// From one socket's filter.
    Diverted(
        Envelope,
        &'a [u8],
        Option<(Sighting, &'a Conditions)>,
        Taker<'a>,
    ),
    /// The device's copy of a group's datagram.
    Copy(Envelope, &'a [u8], Sighting, &'a Conditions, Taker<'a>),
    /// With its whole frame, and the time of its batch.
    Segment(Segment<'a>, &'a [u8], (Micros, Stamp)),
}

pub trait FrameSink: for<'a> Sink<Payload<'a> = Arrival<'a>> {
    /// The cookie of the socket whose diverted datagrams it takes.
    fn diverted_from(&self) -> Option<u64> {
        None
    }
}

pub struct Port {
    pub nic: Box<dyn Nic>,
    pub offloads_checksums: bool,
    framing: Framing,
    pub injector: Injector,
    rules: FxHashSet<FlowKey>,
    /// Whether a rule can outlast its sinks. Its frames are then passed on.
    pub has_slow_rules: bool,
    overflows: Arc<AtomicU64>,
    pub conditions: Conditions,
    /// When the last batch with a TCP segment was taken.
    pub time: Micros,
    /// The buffers of the batch that is being dispatched.
    spent: ArrayVec<u64, BATCH>,
}

impl Port {
    pub fn new(
        nic: Box<dyn Nic>,
        framing: Framing,
        injector: Injector,
        has_slow_rules: bool,
    ) -> Self {
        Self {
            overflows: nic.traits().overflows,
            conditions: Conditions::default(),
            offloads_checksums: nic.offloads_checksums(),
            nic,
            framing,
            injector,
            rules: FxHashSet::default(),
            has_slow_rules,
            time: 0,
            spent: ArrayVec::new(),
        }
    }

    pub fn install_rule(&mut self, key: FlowKey, tag: FlowTag) -> Result<(), Refusal> {
        self.nic.install(&key, tag)?;
        self.rules.insert(key);
        Ok(())
    }

    /// Sends the key's frames to the kernel again, while its sinks still take those under way.
    pub fn lift_rule(&mut self, key: &FlowKey) {
        if self.rules.remove(key) {
            self.nic.remove(*key);
        }
    }

    /// A device's rule also matches what only the kernel can deal with, such as a first fragment.
    /// A group's frame is only a copy, so the kernel has that already.
    #[cold]
    fn pass_to_kernel(&self, frame: &[u8]) -> bool {
        let packet = self.framing.open(frame);
        packet
            .is_ok_and(|(_, packet)| is_for_a_group(packet) || self.injector.inject(packet).is_ok())
    }

    /// Gives the kernel the TCP segment in `frame`, and says whether it took it.
    #[cold]
    pub fn pass_segment(&self, frame: &[u8]) -> bool {
        self.framing.open(frame).is_ok_and(|(_, packet)| {
            let mut packet = packet.to_vec();
            complete_checksum(&mut packet);
            is_for_a_group(&packet)
                || self.injector.inject(&packet).is_ok()
                || match guardian::inject(&packet) {
                    // Nobody can remove a dead guardian's rule. A new connection has yet to pass the firewall.
                    Err(Errno::PIPE) => {
                        !Tuple::is_handshake(&packet) && self.nic.loop_back(&packet)
                    }
                    posted => posted.is_ok(),
                }
        })
    }

    /// Dispatches one batch, and says whether there was any.
    #[inline(always)]
    pub fn poll(&mut self, table: &SteeringTable<impl FrameSink>, taker: Taker<'_>) -> bool {
        if !self.spent.is_empty() {
            // A panic has left them, and some may have been delivered already.
            self.refill();
        }
        let mut frames = Frames::new();
        self.nic.receive(&mut frames);
        if !frames.is_empty() {
            self.dispatch(&frames, table, taker);
        }
        !frames.is_empty()
    }

    #[inline(never)]
    fn dispatch(
        &mut self,
        frames: &Frames,
        table: &SteeringTable<impl FrameSink>,
        taker: Taker<'_>,
    ) {
        let mut total = 0;
        for frame in frames {
            self.spent.push(frame.buffer);
            total += frame.bytes.len() as u64;
        }
        let stats = &table.stats;
        stats.add_alone(RingCounter::FrameBytesReceived, total);
        let (mut batch, mut now) = (Batch::new(table, frames.len()), None);
        for frame in frames {
            // SAFETY: a `Nic` keeps the bytes readable until the refill below, and no sink keeps
            // them.
            #[allow(unsafe_code)]
            let bytes = unsafe { &*frame.bytes };
            if capture::is_capturing() && !self.is_copy(frame, bytes) {
                capture::frame_received(bytes);
            }
            let plain = PlainFrame::of(bytes, &self.framing, frame.has_verified_checksums);
            let (whole, run) = ((frame, bytes), (&mut now, &mut batch));
            let outcome = match plain.filter(|_| frame.socket == 0) {
                Some(plain) if plain.is_tcp() => self.deliver_segment(whole, plain.segment(), run),
                Some(plain) => self.deliver_datagram(whole, plain.datagram(), run, taker),
                None => self.deliver_any(whole, run, taker),
            };
            let dropped = match outcome {
                Ok(true) => continue,
                Ok(false) => RingCounter::DroppedNoSink,
                Err(FrameError::Unsupported) if self.pass_to_kernel(bytes) => continue,
                Err(FrameError::Unsupported) => RingCounter::DroppedUnsupported,
                Err(FrameError::Malformed) => RingCounter::DroppedMalformed,
                Err(FrameError::Checksum) => RingCounter::DroppedChecksum,
                Err(FrameError::Foreign) => RingCounter::DroppedForeign,
            };
            stats.add(dropped, 1);
        }
        batch.finish();
        self.refill();
    }

    /// A frame that is not plain.
    #[inline(never)]
    fn deliver_any(
        &mut self,
        (frame, bytes): (&Frame, &[u8]),
        (now, batch): (&mut Option<Micros>, &mut Batch<'_, impl FrameSink>),
        taker: Taker<'_>,
    ) -> Result<bool, FrameError> {
        let is_verified = frame.has_verified_checksums;
        let datagram = match frame.socket == 0 && is_plainly_tcp(bytes) {
            true => Err(FrameError::Unsupported),
            false => parse_frame(bytes, &self.framing_of(frame), is_verified),
        };
        if !matches!(datagram, Err(FrameError::Unsupported)) {
            return self.deliver_datagram((frame, bytes), datagram, (now, batch), taker);
        }
        let segment = parse_segment(bytes, &self.framing, is_verified);
        self.deliver_segment((frame, bytes), segment, (now, batch))
    }

    /// Says whether it found a taker. One with no sink may have matched an overdue rule.
    #[inline(always)]
    fn deliver_datagram(
        &mut self,
        (frame, bytes): (&Frame, &[u8]),
        datagram: Result<Datagram, FrameError>,
        (now, batch): (&mut Option<Micros>, &mut Batch<'_, impl FrameSink>),
        taker: Taker<'_>,
    ) -> Result<bool, FrameError> {
        let datagram = datagram?;
        let payload = &bytes[datagram.payload];
        let mut envelope = Envelope::new(payload.len(), datagram.ttl, datagram.tos);
        (envelope.source, envelope.destination) =
            (datagram.source.into(), datagram.destination.into());
        (envelope.time, envelope.hardware_time) = (frame.stamp.kernel, frame.stamp.hardware);
        let key = FlowKey::new(Protocol::Udp, envelope.destination, envelope.source);
        if frame.socket != 0 || datagram.destination.ip().is_multicast() {
            if (1..payload.len()).contains(&frame.segment_size.into()) {
                return Ok(self.deliver_coalesced(frame, (&key, envelope, payload), batch));
            }
            let may_come_twice = self.conditions.debts.is_some() && key.is_multicast();
            let sighting = may_come_twice.then(|| {
                sighting(
                    self.framing_of(frame).open(bytes).ok()?.1,
                    &envelope,
                    payload,
                    now,
                )
            });
            return Ok(self.deliver_shared(
                frame.socket,
                (&key, envelope, payload),
                sighting.flatten(),
                batch,
                taker,
            ));
        }
        let arrival = Arrival::Datagram(&envelope, payload, taker);
        Ok(batch.deliver(frame.tag, &key, &arrival)
            || self.has_slow_rules && self.pass_to_kernel(bytes))
    }

    #[inline(never)]
    fn deliver_coalesced(
        &mut self,
        frame: &Frame,
        (key, whole, payload): (&FlowKey, Envelope, &[u8]),
        batch: &mut Batch<'_, impl FrameSink>,
    ) -> bool {
        payload.chunks(frame.segment_size.into()).all(|segment| {
            let mut envelope = Envelope::new(segment.len(), whole.ttl(), whole.tos());
            (envelope.source, envelope.destination) = (whole.source, whole.destination);
            envelope.time = whole.time;
            self.deliver_shared(frame.socket, (key, envelope, segment), None, batch, None)
        })
    }

    /// A datagram that other sockets may get too: from this `socket`'s filter, or else a copy.
    fn deliver_shared(
        &mut self,
        socket: u64,
        (key, envelope, payload): (&FlowKey, Envelope, &[u8]),
        sighting: Option<Sighting>,
        batch: &mut Batch<'_, impl FrameSink>,
        taker: Taker<'_>,
    ) -> bool {
        if socket == 0 {
            (self.conditions.overflows, self.conditions.gaps) =
                (self.overflows.load(Acquire), self.nic.gaps());
            let arrival = sighting
                .map(|copy| Arrival::Copy(envelope, payload, copy, &self.conditions, taker));
            arrival.inspect(|arrival| _ = batch.deliver(None, key, arrival));
            return true;
        }
        let arrival = Arrival::Diverted(
            envelope,
            payload,
            sighting.zip(Some(&self.conditions)),
            taker,
        );
        let mut deliver =
            |key| batch.deliver_where(|sink| sink.diverted_from() == Some(socket), key, &arrival);
        deliver(key) || deliver(&key.on_any_address())
    }

    /// A filter's frames have no VLAN tag.
    #[inline(always)]
    fn framing_of(&self, frame: &Frame) -> Framing {
        Framing {
            vlan: self.framing.vlan.filter(|_| frame.socket == 0),
            ..self.framing
        }
    }

    #[cold]
    fn is_copy(&self, frame: &Frame, bytes: &[u8]) -> bool {
        frame.socket == 0 && (self.framing.open(bytes)).is_ok_and(|(_, it)| is_for_a_group(it))
    }

    /// Says whether it found a taker. One with no sink may have matched just before a give-back.
    #[inline(always)]
    fn deliver_segment(
        &mut self,
        (frame, bytes): (&Frame, &[u8]),
        parsed: Result<TcpFrame<'_>, FrameError>,
        (now, batch): (&mut Option<Micros>, &mut Batch<'_, impl FrameSink>),
    ) -> Result<bool, FrameError> {
        let mut parsed = parsed?;
        self.time = *now.get_or_insert_with(clock::monotonic);
        parsed.segment.waited = frame.stamp.age_at(self.time);
        let key = FlowKey::connected(Protocol::Tcp, parsed.destination, parsed.source);
        let arrival = Arrival::Segment(parsed.segment, bytes, (self.time, frame.stamp));
        Ok(batch.deliver(frame.tag, &key, &arrival) || self.pass_segment(bytes))
    }

    #[inline]
    fn refill(&mut self) {
        self.nic.refill(&self.spent);
        self.spent.clear();
    }
}

fn sighting(
    packet: &[u8],
    envelope: &Envelope,
    payload: &[u8],
    now: &mut Option<Micros>,
) -> Option<Sighting> {
    Some(Sighting {
        fingerprint: fingerprint::of(packet, payload)?,
        marks: [envelope.ttl(), envelope.tos()],
        hardware_time: envelope.hardware_time,
        time: *now.get_or_insert_with(clock::monotonic),
    })
}
