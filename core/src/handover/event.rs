//! What a stream's machine is told, and what it asks for.

use std::time::Duration;

use arrayvec::ArrayVec;

use super::release::{Refusal, Release};
use super::select::RingKind;
use crate::shm::{ReaderPhase, WriterPhase};
use crate::stats::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// A send or a receive begins.
    Call,
    /// The view may have changed, or the deadline has come.
    Look,
    /// An epoll set has begun to watch the ring.
    Lifted,
    GiveBack(Release),
    /// From now on the flow is eager: it is borrowed at turns, and not inside calls.
    Hurry,
    /// The service thread has come, at [`super::Handover::next_turn`].
    Turn,

    /// No attempt is worth its cost before this many more calls.
    NotYet(u32),
    /// An attempt goes on, for this reason.
    Pairing(Reason),
    Refused(Refusal),
    /// The attempt has given the stream a path, which carries nothing yet.
    Attached,

    /// A send has found or left the queue too full, or has left as much in the kernel socket.
    Congested,
    /// The program has asked how many of its bytes have yet to arrive, and some have.
    OutputAwaited,
    /// Input lies unread. The next borrow has to wait for this many calls.
    Neglected(u32),
    /// A receive has found nothing on the kernel socket.
    KernelDry,
    /// A receive has found the kernel socket's end of file.
    EndOfFile,
    /// A receive has found that the partner has taken its bytes back.
    Recalled,
    /// The kernel socket is readable, or else has urgent data or an ending.
    KernelReadable,
    KernelTrouble(Reason),
    ReadsCounted(Count),
    WritesCounted(Count),
    /// The kernel socket has bytes that may not have arrived. If we died with others behind them in
    /// shared memory, no refill could put those in their place.
    Unacknowledged,
    TookBack(TookBack),
    Departed(bool),
    KernelQueues(KernelQueues),
    Refilled(Refill),

    /// A steering rule that was slow to come is in force, so segments wait for the take-over.
    Steered,
    /// The take-over goes on once the guardian has answered.
    AwaitingGuardian,
    TookOver,
    /// A NIC ring can no longer carry the flow.
    RingEnded(Refusal),
    HasRoute(bool),
    /// There is a route, and retransmissions go unanswered. Linux would give up after the time `left`.
    Stalled {
        left: Duration,
        may_run_on: bool,
    },
    /// Whether a new guardian could give a stranded flow back.
    HasGuardian(bool),
    /// Whether the rebuilt socket has had an ACK, or has ended.
    Answered(bool),
    /// Whether the peer's segments come through the ring, if that is known yet.
    PathIsSymmetric(Option<bool>),
    /// The borrow has served so many calls that its cost is forgotten.
    PaidOff,
}

/// The driver carries them out in order, and reports each one's event before the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Report [`Event::Look`].
    Look,
    /// Start an attempt or move it on: [`Event::NotYet`], [`Event::Pairing`], [`Event::Refused`] or
    /// [`Event::Attached`].
    Try(RingKind),
    Show(Reason),
    /// Take the driver's lock, check for other users again, and have epoll sets watch the ring:
    /// [`Event::Call`] or [`Event::GiveBack`].
    Drive,
    /// Include one-shot registrations, which is slow.
    LiftOneShots,
    /// Drop the attempt or the path. The flow is on the kernel.
    End(Refusal),

    /// Compare our count of the kernel socket's bytes with the kernel's.
    CountReads,
    /// The same, if the kernel socket could take a full queue back, or [`Event::Unacknowledged`].
    CountWrites,
    /// Let the partner send on the ring.
    Invite,
    /// Send on the ring from now on.
    Open,
    /// Ask how far the partner has read. If a reset is to follow, bytes may be left with it.
    Freeze(Ending),
    /// Write to the kernel socket what the ring has not delivered: [`Event::TookBack`].
    TakeBack,
    /// Whether the kernel has sent those bytes: [`Event::Departed`].
    AskDeparture,
    AskKernelQueues,
    /// End our sending, and tell the partner what to do with its own.
    Close(ReaderPhase),
    NoteSilence,
    /// Drop the driver's lock. Only the partner is still awaited, which need hold no other user up.
    Yield,
    /// Move the unread bytes to where the partner cannot take them back.
    KeepUnread,
    /// Put them into the kernel socket, since the partner never will: [`Event::Refilled`].
    Refill(RefillEnd),
    Reset,
    ResetOnClose,
    /// Hold ECONNRESET for the program, unless the kernel socket has an error.
    ReportReset,

    /// Park the kernel socket and start the engine: [`Event::AwaitingGuardian`], [`Event::TookOver`]
    /// or [`Event::Refused`].
    TakeOver,
    /// [`Event::HasRoute`] or [`Event::Stalled`].
    AskRoute,
    AskAnswer,
    /// End the connection with ETIMEDOUT.
    TimeOut,
    AskPathSymmetry,
    /// Show the program how a stranded connection has ended, if it has.
    Tend,
    /// [`Event::HasGuardian`].
    AskGuardian,
    /// Leave it to the service thread, which sends its last bytes and its FIN.
    Orphan,
    /// Reset it at both ends.
    Abandon,
}

pub type Actions = ArrayVec<Action, 6>;

/// Where the next received byte comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inflow {
    Kernel,
    /// The kernel, up to the partner's switch. Nobody may wait on the kernel socket alone.
    Switching,
    Ring,
    /// The kernel, which has yet to get bytes that were on the ring.
    Returning,
    /// Nowhere yet: the kernel socket is being parked or rebuilt.
    Held,
}

/// Where the next sent byte goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outflow {
    Kernel,
    Ring,
    /// Nowhere yet, since earlier ones have to reach the kernel, or to leave it.
    Held,
}

/// What follows a give-back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    None,
    Close,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Count {
    Agrees,
    /// The program has some way of its own to the socket.
    Differs,
    NotNow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TookBack {
    /// There was nothing, or the connection had ended.
    Nothing,
    All,
    /// The kernel is short of memory.
    Part,
    /// It goes on once the guardian has answered, and the kernel socket is unusable meanwhile.
    AwaitingGuardian,
    /// Only a guardian could do it, and there is none. The engine runs again.
    Stranded,
    Failed,
}

/// What follows the bytes of a refill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RefillEnd {
    /// The peer's own FIN or reset, which has to have come.
    AsPeer,
    /// That is overdue. Only it could show that no byte is missing after ours.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Refill {
    Done,
    /// The peer's socket is still open.
    NotYet,
    Impossible,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KernelQueues {
    pub unread: u64,
    /// What can be counted on to fit in the receive window.
    pub room: u64,
    pub has_error: bool,
    pub has_ended: bool,
}

/// What can be seen with no system call. It comes with every event.
#[derive(Clone, Copy, Debug, Default)]
pub struct View {
    /// No attempt may start.
    pub is_kernel_only: bool,
    /// Another process may hold the socket.
    pub is_shared: bool,
    /// Its last descriptor was closed behind our back.
    pub is_lost: bool,
    /// Threads that use or watch the kernel socket alone.
    pub has_kernel_readers: bool,
    pub has_kernel_writers: bool,
    pub has_kernel_users: bool,
    /// An epoll set watches the kernel socket alone.
    pub has_kernel_registrations: bool,
    /// The program may wait for input where no hook sees it.
    pub may_wait_unseen: bool,
    /// The bytes that have been read from the kernel socket.
    pub kernel_read: u64,
    pub partner: PartnerView,
}

impl View {
    /// How many bytes are still to come through the kernel, once the partner has switched.
    pub fn missing(&self) -> Option<u64> {
        Some(self.partner.switch_at?.saturating_sub(self.kernel_read))
    }
}

/// The other end of a flow on the local or the rdma ring. Phases are read before the cursors.
#[derive(Clone, Copy, Debug, Default)]
pub struct PartnerView {
    pub reading: ReaderPhase,
    pub writing: WriterPhase,
    pub is_gone: bool,
    /// It shares our memory, but not our network namespace.
    pub is_bridged: bool,
    /// It has let a request time out, and said nothing since.
    pub is_silent: bool,
    /// It has used up its [`super::WaitBudget`].
    pub is_overdrawn: bool,
    /// The ring itself has failed, which looks like a give-back.
    pub failure: Option<Reason>,

    /// How many bytes come through the kernel before the ring's, once it has switched.
    pub switch_at: Option<u64>,
    pub unread: u64,
    /// Some of those are out of its reach.
    pub is_kept: bool,
    /// Unread bytes that it has frozen, to send them through the kernel.
    pub recalled: u64,
    /// It may yet add bytes or release recalled ones, whatever we have told it.
    pub may_add: bool,
    /// The kernel socket has been found empty since its last bytes came, or we have answered them.
    pub is_order_known: bool,
    /// It has found that its program wrote to the kernel socket behind its back.
    pub has_unseen_bytes: bool,
    /// It has died, and nobody can vouch that its program did not.
    pub is_uncounted: bool,
    /// Some of its bytes may never arrive.
    pub has_loss: bool,

    /// How many of our bytes it has read, unless its cursor cannot be right.
    pub delivered: Option<u64>,
    pub is_writable: bool,
    /// It has yet to answer [`Action::Freeze`].
    pub owes_answer: bool,
}

impl PartnerView {
    /// Whether it will take back no more than it has.
    pub fn has_closed(&self) -> bool {
        self.is_gone || self.writing == WriterPhase::Closed
    }

    /// Whether it is not waited for.
    pub fn is_unresponsive(&self) -> bool {
        self.is_silent || self.is_overdrawn
    }

    /// Whether the kernel socket's end of file may not be the stream's.
    pub fn may_have_more(&self) -> bool {
        self.unread > 0 || self.may_add || self.has_loss
    }
}
