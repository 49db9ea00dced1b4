//! Where a NIC ring's frames go.

use std::cell::RefCell;
use std::sync::Arc;

use super::port::{Arrival, FrameSink};
use super::{Arbiter, Connection, Subscription};
use crate::ring::Sink;
use crate::stats::RingCounter;

pub enum NicSink {
    Datagrams(Subscription),
    Segments(Arc<Connection>),
}

impl NicSink {
    pub fn arbiter(&self) -> Option<&RefCell<Arbiter>> {
        match self {
            Self::Datagrams(subscription) => subscription.arbiter(),
            Self::Segments(_) => None,
        }
    }

    pub fn socket_number(&self) -> Option<usize> {
        match self {
            Self::Datagrams(subscription) => subscription.inbox.owner.number(),
            Self::Segments(connection) => connection.owner.number(),
        }
    }
}

impl FrameSink for NicSink {
    fn diverted_from(&self) -> Option<u64> {
        match self {
            Self::Datagrams(subscription) => subscription.diversion.as_ref().map(|it| it.socket),
            Self::Segments(_) => None,
        }
    }
}

impl Sink for NicSink {
    type Payload<'a> = Arrival<'a>;

    #[inline(always)]
    fn deliver(&self, arrival: &Arrival<'_>) -> Result<(), RingCounter> {
        match (self, arrival) {
            (Self::Datagrams(subscription), &Arrival::Datagram(envelope, payload, taker)) => {
                subscription.deliver(envelope, payload, taker);
                Ok(())
            }
            (
                Self::Datagrams(subscription),
                &Arrival::Diverted(envelope, payload, sighting, taker),
            ) => subscription.deliver_diverted(envelope, payload, sighting, taker),
            (
                Self::Datagrams(subscription),
                &Arrival::Copy(envelope, payload, copy, conditions, taker),
            ) => {
                subscription.deliver_copy(envelope, payload, copy, conditions, taker);
                Ok(())
            }
            (Self::Segments(connection), Arrival::Segment(segment, frame, time)) => {
                connection.deliver(segment, frame, *time)
            }
            _ => Err(RingCounter::DroppedNoSink),
        }
    }

    #[inline(always)]
    fn flush(&self) {
        match self {
            Self::Datagrams(subscription) => subscription.inbox.wake(),
            Self::Segments(connection) => connection.ask_to_be_served(),
        }
    }
}
