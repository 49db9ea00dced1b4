//! Where a NIC ring's frames go.

use std::sync::Arc;

use super::port::{Arrival, Content};
use super::{Connection, Subscription};
use crate::ring::{DropCause, Sink};

pub enum NicSink {
    Datagrams(Subscription),
    Segments(Arc<Connection>),
}

impl Sink<Arrival> for NicSink {
    #[inline(always)]
    fn deliver(&self, arrival: &Arrival) -> Result<(), DropCause> {
        match (self, &arrival.content) {
            (Self::Datagrams(subscription), Content::Datagram(datagram)) => {
                subscription.deliver(datagram);
                Ok(())
            }
            (Self::Segments(connection), Content::Segment(segment)) => connection.deliver(segment),
            _ => Err(DropCause::NoSink),
        }
    }

    fn socket_number(&self) -> Option<usize> {
        match self {
            Self::Datagrams(subscription) => subscription.inbox.owner.number(),
            Self::Segments(connection) => connection.owner.number(),
        }
    }

    #[inline]
    fn flush(&self) {
        match self {
            Self::Datagrams(subscription) => subscription.inbox.wake(),
            Self::Segments(connection) => connection.ring().timers.mark_ready(connection),
        }
    }
}
