//! Completion queues, plain and extended.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::ptr;
use std::time::Duration;

use zerocopy::FromZeros;

use super::bindings as c;
use super::channel::Channel;
use super::context::Context;
use super::library::{Owned, check, is_unsupported};
use crate::ring::BATCH;
use crate::sys::{Errno, Result, spin_until};

const NO_REQUEST: u64 = u64::MAX;
/// The kernel adjusts the clock in microseconds, unless its processor is taken away meanwhile.
const CLOCK_PATIENCE: Duration = Duration::from_secs(1);

/// Of one that failed, only `id` and `status` are known.
#[derive(Default)]
pub struct Completion {
    pub id: u64,
    pub status: u32,
    pub len: u32,
    pub flags: u32,
    pub tag: u32,
    pub nanoseconds: u64,
}

#[derive(Clone, Copy, Debug)]
enum Clock {
    Absent,
    Wall,
    /// The wall clock, with seconds in the high half of a stamp and nanoseconds in the low.
    RealTime,
    /// A free-running counter, with the nanoseconds in a tick as a 32.32 fixed-point number.
    Ticks(u64),
}

/// What an extended queue reports beyond a plain one.
#[derive(Clone, Copy, Debug)]
struct Extras {
    has_tags: bool,
    clock: Clock,
}

impl Extras {
    /// Every combination that is worth an extended queue, the best first.
    fn choices(clock_khz: u64) -> impl Iterator<Item = Self> {
        let ticks = NonZeroU64::new(clock_khz).map(|khz| Clock::Ticks((1_000_000 << 32) / khz));
        let clocks = [Some(Clock::Wall), ticks, Some(Clock::Absent)];
        [true, false]
            .into_iter()
            .flat_map(move |has_tags| {
                clocks
                    .into_iter()
                    .flatten()
                    .map(move |clock| Self { has_tags, clock })
            })
            .filter(|extras| extras.has_tags || !matches!(extras.clock, Clock::Absent))
    }

    fn fields(self) -> u64 {
        let tag = if self.has_tags {
            c::IBV_WC_EX_WITH_FLOW_TAG
        } else {
            0
        };
        let time = match self.clock {
            Clock::Absent => 0,
            Clock::Wall | Clock::RealTime => c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
            Clock::Ticks(_) => c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
        };
        (c::IBV_WC_EX_WITH_BYTE_LEN | tag | time).into()
    }

    /// # Safety
    /// `queue` must have been made with these extras, and a poll must be at a completion.
    #[inline(always)]
    unsafe fn read(&self, queue: *mut c::ibv_cq_ex, wants_time: bool) -> Completion {
        // SAFETY: the caller vouches for `queue`, and only fields that were asked for are read.
        unsafe {
            let (id, status) = ((*queue).wr_id, (*queue).status);
            if status != c::IBV_WC_SUCCESS {
                return Completion {
                    id,
                    status,
                    ..Completion::default()
                };
            }
            macro_rules! field {
                ($reader:ident) => {
                    (*queue).$reader.map_or(0, |read| read(queue))
                };
            }
            Completion {
                id,
                status,
                len: field!(read_byte_len),
                flags: field!(read_wc_flags),
                tag: if self.has_tags {
                    field!(read_flow_tag)
                } else {
                    0
                },
                nanoseconds: match self.clock {
                    _ if !wants_time => 0,
                    Clock::Absent => 0,
                    Clock::Wall => field!(read_completion_wallclock_ns),
                    Clock::RealTime => {
                        let stamp = field!(read_completion_wallclock_ns);
                        (stamp >> 32) * 1_000_000_000 + u64::from(stamp as u32)
                    }
                    Clock::Ticks(period) => {
                        ((u128::from(field!(read_completion_ts)) * u128::from(period)) >> 32) as u64
                    }
                },
            }
        }
    }
}

/// Every method takes the context that the queue was made in.
pub struct CompletionQueue {
    raw: Owned<c::ibv_cq>,
    extras: Option<Extras>,
}

impl CompletionQueue {
    pub fn plain(context: &Context, depth: u32, channel: Option<&Channel>) -> Result<Self> {
        let library = context.library;
        let channel = channel.map_or(ptr::null_mut(), Channel::as_ptr);
        // SAFETY: the context and the channel are alive.
        let raw = unsafe {
            let make = || {
                (library.ibv_create_cq)(context.as_ptr(), depth as _, ptr::null_mut(), channel, 0)
            };
            Owned::new(make, library.ibv_destroy_cq)
        }?;
        Ok(Self { raw, extras: None })
    }

    /// A queue with flow tags and timestamps, as far as the device has them.
    pub fn richest(
        context: &Context,
        depth: u32,
        channel: &Channel,
        clock_khz: u64,
    ) -> Result<Self> {
        for mut extras in Extras::choices(clock_khz) {
            let mut wanted = c::ibv_cq_init_attr_ex {
                cqe: depth,
                channel: channel.as_ptr(),
                comp_mask: c::IBV_CQ_INIT_ATTR_MASK_FLAGS,
                flags: c::IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
                wc_flags: extras.fields(),
                ..FromZeros::new_zeroed()
            };
            // SAFETY: the channel is this context's.
            match unsafe { context.create_cq_ex(&mut wanted) } {
                Ok(raw) => {
                    if matches!(extras.clock, Clock::Wall) && gives_raw_stamps(context, &raw)? {
                        extras.clock = Clock::RealTime;
                    }
                    log::debug!("verbs: completions have {extras:?}");
                    let extras = Some(extras);
                    return Ok(Self { raw, extras });
                }
                Err(error) if is_unsupported(error) => {}
                Err(error) => return Err(error),
            }
        }
        Self::plain(context, depth, Some(channel))
    }

    pub fn as_ptr(&self) -> *mut c::ibv_cq {
        self.raw.as_ptr()
    }

    pub fn has_tags(&self) -> bool {
        self.extras.is_some_and(|extras| extras.has_tags)
    }

    /// Takes up to `most` completions, which is from 1 to [`BATCH`].
    #[inline]
    pub fn poll(&self, context: &Context, most: usize, take: impl FnMut(Completion)) -> Result<()> {
        // SAFETY: the poll is this queue's.
        let finish = |poll| unsafe { self.finish_poll(poll, context, (most, false), take) };
        self.begin_poll()?.map_or(Ok(()), finish)
    }

    /// The first half of [`Self::poll`], which is all that a spin needs. Gives `None` if the queue
    /// is known to be empty.
    #[inline(always)]
    pub fn begin_poll(&self) -> Result<Option<Poll>> {
        if self.extras.is_none() {
            return Ok(Some(Poll(())));
        }
        let queue = self.as_ptr().cast::<c::ibv_cq_ex>();
        // SAFETY: the queue is an extended one, and no poll is under way.
        match unsafe { start_poll(queue) } {
            libc::ENOENT => Ok(None),
            0 => Ok(Some(Poll(()))),
            // SAFETY: as above.
            error => Ok(unsafe { start_after(error, queue) }?.then_some(Poll(()))),
        }
    }

    /// The second half. Reading a timestamp costs a provider's call, so it has to be wanted.
    ///
    /// # Safety
    /// The poll must be this queue's.
    #[inline(always)]
    pub unsafe fn finish_poll(
        &self,
        _: Poll,
        context: &Context,
        (most, wants_time): (usize, bool),
        take: impl FnMut(Completion),
    ) -> Result<()> {
        match &self.extras {
            Some(extras) => self.poll_extended(extras, (most, wants_time), take),
            None => self.poll_plain(context, most, take),
        }
    }

    #[inline(always)]
    fn poll_plain(
        &self,
        context: &Context,
        most: usize,
        mut take: impl FnMut(Completion),
    ) -> Result<()> {
        let poll = context.operations().poll_cq.ok_or(Errno::OPNOTSUPP)?;
        let mut entries = [MaybeUninit::<c::ibv_wc>::uninit(); BATCH];
        let entries = &mut entries[..most];
        // SAFETY: there is room for `most` entries.
        let count = unsafe { poll(self.as_ptr(), most as _, entries.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| Errno::IO)?;
        for entry in entries.iter().take(count).map(MaybeUninit::as_ptr) {
            // SAFETY: the provider wrote the first two fields, and on success the others.
            take(unsafe {
                let (id, status) = ((*entry).wr_id, (*entry).status);
                let (len, flags) = match status {
                    c::IBV_WC_SUCCESS => ((*entry).byte_len, (*entry).wc_flags),
                    _ => (0, 0),
                };
                Completion {
                    id,
                    status,
                    len,
                    flags,
                    ..Completion::default()
                }
            });
        }
        Ok(())
    }

    #[inline(always)]
    fn poll_extended(
        &self,
        extras: &Extras,
        (most, wants_time): (usize, bool),
        mut take: impl FnMut(Completion),
    ) -> Result<()> {
        let queue = self.as_ptr().cast::<c::ibv_cq_ex>();
        // SAFETY: the queue is an extended one, whose poll has started.
        let outcome = unsafe {
            let (Some(next), Some(end)) = ((*queue).next_poll, (*queue).end_poll) else {
                return Err(Errno::OPNOTSUPP);
            };
            let mut left = most;
            let outcome = loop {
                take(extras.read(queue, wants_time));
                left -= 1;
                match if left > 0 { next(queue) } else { libc::ENOENT } {
                    0 => {}
                    libc::ENOENT => break Ok(()),
                    error => break check(error),
                }
            };
            end(queue);
            outcome
        };
        match outcome {
            Err(Errno::NOENT) => Ok(()),
            outcome => outcome,
        }
    }

    /// Asks for one event on the channel, at the next completion.
    pub fn arm(&self, context: &Context) -> Result<()> {
        let request = context.operations().req_notify_cq.ok_or(Errno::OPNOTSUPP)?;
        // SAFETY: the queue is alive.
        check(unsafe { request(self.as_ptr(), 0) })
    }
}

/// A poll that may have completions.
#[must_use = "the provider takes no other until it is finished"]
pub struct Poll(());

/// # Safety
/// `queue` must be alive, with no poll under way.
#[inline(always)]
unsafe fn start_poll(queue: *mut c::ibv_cq_ex) -> c_int {
    // SAFETY: the caller vouches for `queue`.
    unsafe {
        (*queue).wr_id = NO_REQUEST;
        let wishes = &mut c::ibv_poll_cq_attr { comp_mask: 0 };
        ((*queue).start_poll).map_or(libc::EOPNOTSUPP, |start| start(queue, wishes))
    }
}

/// Says whether a poll has started, although [`start_poll`] has returned `error`.
///
/// EBUSY says that there is a completion, but the kernel is adjusting the wall clock. A caller that
/// was told of none would take the queue for drained.
///
/// # Safety
/// As for [`start_poll`].
#[cold]
unsafe fn start_after(error: c_int, queue: *mut c::ibv_cq_ex) -> Result<bool> {
    // Older versions of mlx5's provider have taken the completion by then. They still have the
    // clock's last adjustment, and a single-threaded queue has no lock to lose.
    let judge = |returned| match check(returned) {
        // SAFETY: the caller vouches for `queue`.
        Err(Errno::BUSY) if unsafe { (*queue).wr_id } != NO_REQUEST => Ok(true),
        Err(Errno::NOENT) => Ok(false),
        started => started.map(|()| true),
    };
    let mut started = judge(error);
    if started == Err(Errno::BUSY) {
        spin_until(CLOCK_PATIENCE, || {
            // SAFETY: as above.
            started = judge(unsafe { start_poll(queue) });
            started != Err(Errno::BUSY)
        });
    }
    started
}

/// When the NIC keeps real time, mlx5 reads the wall clock with its function for raw stamps, which
/// converts nothing. Asking for both kinds would have it convert, but from the free-running clock,
/// which the kernel's own stamps then do not follow and some NICs refuse.
fn gives_raw_stamps(context: &Context, queue: &Owned<c::ibv_cq>) -> Result<bool> {
    let mut wanted = c::ibv_cq_init_attr_ex {
        cqe: 1,
        wc_flags: c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.into(),
        ..FromZeros::new_zeroed()
    };
    // SAFETY: it names no channel.
    let sample = match unsafe { context.create_cq_ex(&mut wanted) } {
        Err(error) if is_unsupported(error) => return Ok(false),
        made => made?,
    };
    // SAFETY: both queues are extended ones.
    let [queue, sample] =
        [queue, &sample].map(|it| unsafe { &*it.as_ptr().cast::<c::ibv_cq_ex>() });
    let readers = queue
        .read_completion_wallclock_ns
        .zip(sample.read_completion_ts);
    Ok(readers.is_some_and(|(wall, raw)| ptr::fn_addr_eq(wall, raw)))
}
