//! Putting a ring's control connection and its flows' queues in the guardian's care. Whatever fails
//! here leaves a flow working, and makes this process's death a reset.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::control::Control;
use super::message::Tag;
use crate::guardian::message::{Failure, Order, RdmaName, Request};
use crate::guardian::{self, AWAITING_GUARDIAN, GuardianId, Tuple};
use crate::proto::Protocol;
use crate::shm::queues::Queues;
use crate::sys::clock::Moment;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, mapping};

/// Half of what the partner allows for joining.
const PATIENCE: Duration = Duration::from_secs(1);

static LAST_NUMBER: AtomicU32 = AtomicU32::new(0);

/// Starts a guardian if there is none, and says whether its welcome is still to come.
pub fn await_guardian() -> bool {
    guardian::reach_any() == Err(AWAITING_GUARDIAN)
}

pub struct RingEnrolment {
    number: u32,
    standing: Standing,
}

#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// The one that has been sent the control connection.
    guardian: Option<GuardianId>,
    /// A flow has joined while the process had none.
    has_missed_guardian: bool,
}

impl Standing {
    /// Whether the flows have to be borrowed anew to have one. It can take a system call.
    pub fn is_outdated(self) -> bool {
        self.guardian.is_some_and(GuardianId::is_over)
            || self.has_missed_guardian && guardian::present().is_ok()
    }
}

impl RingEnrolment {
    pub fn new() -> Self {
        Self {
            number: LAST_NUMBER.fetch_add(1, Relaxed),
            standing: Standing::default(),
        }
    }

    fn name(&self, tag: Tag) -> RdmaName {
        let ring = self.number;
        RdmaName { ring, tag }
    }

    /// Fails with EAGAIN until the connection is established, and while the guardian is behind.
    fn enrol(&mut self, control: &mut Control, unwritten: usize) -> Result<GuardianId> {
        if let Some(guardian) = self.standing.guardian {
            return Ok(guardian);
        }
        let tenure = guardian::present().map_err(|_| Errno::PIPE)?.tenure;
        let ledger = control.open_ledger(unwritten)?;
        tenure.post_with(
            Request::new(Order::EnrolControl, Tuple::default()),
            self.name(0).as_bytes(),
            &[control.passed(), (&ledger).into()],
        )?;
        Ok(*self.standing.guardian.insert(tenure))
    }

    fn post(&self, order: Order, tag: Tag) {
        if let Some(guardian) = self.standing.guardian {
            let request = Request::new(order, Tuple::default());
            let _ = guardian.post(request, self.name(tag).as_bytes());
        }
    }

    pub fn release_flow(&self, tag: Tag) {
        self.post(Order::ReleaseQueues, tag);
    }

    /// With all its flows.
    pub fn release(&mut self) {
        self.post(Order::ReleaseControl, 0);
        self.standing = Standing::default();
    }

    pub fn standing(&self) -> Standing {
        self.standing
    }
}

enum Stage {
    Unsent(PrivateFd),
    Sent(GuardianId),
    Failed(Errno),
    Over,
}

/// A flow's enrolment, while it joins. Afterwards the process keeps no descriptor for it.
pub struct FlowEnrolment {
    tuple: Tuple,
    stage: Stage,
    until: Moment,
}

impl FlowEnrolment {
    /// Also makes the queues, which are private if the guardian cannot have them.
    pub fn new(tuple: Tuple, capacity: usize) -> Result<(Self, Queues)> {
        let share = || -> Result<_> {
            let len = Queues::memory_bytes(Protocol::Tcp, capacity);
            let file = mapping::create_sealed("sockaccel-rdma-queues", len)?;
            let queues = Queues::shared(&file, Protocol::Tcp, capacity)?;
            Ok((Stage::Unsent(file), queues))
        };
        let shared = guardian::present()
            .map_err(|_| Errno::PIPE)
            .and_then(|_| share());
        let (stage, queues) = shared.or_else(|error| {
            Queues::private(capacity).map(|queues| (Stage::Failed(error), queues))
        })?;
        let until = Moment::now() + PATIENCE;
        Ok((
            Self {
                tuple,
                stage,
                until,
            },
            queues,
        ))
    }

    /// Says whether it is over, for better or worse. `unwritten` bytes wait for `control`.
    pub fn advance(
        &mut self,
        tag: Tag,
        ring: &mut RingEnrolment,
        (control, unwritten): (&mut Control, usize),
    ) -> bool {
        let request = Request::new(Order::EnrolQueues, self.tuple);
        let outcome = match &self.stage {
            Stage::Over => return true,
            &Stage::Failed(error) => Poll::Ready(Err(error.into())),
            Stage::Unsent(file) => {
                let sent = ring.enrol(control, unwritten).and_then(|guardian| {
                    let attached = [file.into()];
                    (guardian.submit(request, ring.name(tag).as_bytes(), &attached))
                        .map(|()| guardian)
                });
                match sent.map(|guardian| self.stage = Stage::Sent(guardian)) {
                    Ok(()) | Err(Errno::AGAIN) => Poll::Pending,
                    Err(error) => Poll::Ready(Err(error.into())),
                }
            }
            Stage::Sent(guardian) => (guardian.answer(request)).map(|it| it.transpose().map(drop)),
        };
        match outcome {
            Poll::Pending if Moment::now() < self.until => return false,
            Poll::Pending => note_failure(Errno::TIMEDOUT.into()),
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(failure)) => {
                // It refused the control connection, which the next flow offers again.
                ring.standing
                    .guardian
                    .take_if(|_| failure == Errno::NOENT.into());
                ring.standing.has_missed_guardian |= failure == Errno::PIPE.into();
                note_failure(failure);
            }
        }
        self.stage = Stage::Over;
        true
    }
}

fn note_failure(failure: Failure) {
    log::info!("rdma: no guardian will finish this flow if the process is killed: {failure:?}");
}
