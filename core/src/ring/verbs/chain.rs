//! Lists of work requests.

use std::ptr;

use zerocopy::FromZeros;

use super::bindings as c;
use super::queue_pair::QueuePair;

/// A work request for one buffer.
pub trait Request: FromZeros {
    fn link(&mut self, segment: *mut c::ibv_sge, next: *mut Self);
}

macro_rules! request {
    ($($type:ty),*) => {$(
        impl Request for $type {
            #[inline]
            fn link(&mut self, segment: *mut c::ibv_sge, next: *mut Self) {
                (self.sg_list, self.num_sge, self.next) = (segment, 1, next);
            }
        }
    )*};
}

request!(c::ibv_send_wr, c::ibv_recv_wr);

type Post<R> = unsafe extern "C" fn(*mut c::ibv_qp, *mut R, *mut *mut R) -> std::ffi::c_int;

/// Work requests that are waiting to be posted together.
pub struct Chain<R> {
    entries: Box<[(R, c::ibv_sge)]>,
    len: usize,
}

impl<R: Request> Chain<R> {
    pub fn with_capacity(capacity: u32) -> Self {
        let entries = (0..capacity)
            .map(|_| (R::new_zeroed(), c::ibv_sge::new_zeroed()))
            .collect();
        Self { entries, len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The entry for [`Self::push`] to add. It still has the fields of its last use, which spares
    /// clearing the many that nobody sets.
    #[inline(always)]
    pub fn next(&mut self) -> &mut (R, c::ibv_sge) {
        &mut self.entries[self.len]
    }

    #[inline(always)]
    pub fn push(&mut self) {
        assert!(self.len < self.entries.len());
        self.len += 1;
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Posts with one doorbell, and says how many requests were taken. The others stay.
    ///
    /// # Safety
    /// Each request must be inline, or name a buffer of the pair's pool that nothing else uses.
    #[inline(always)]
    pub unsafe fn post(&mut self, pair: &QueuePair, post: Option<Post<R>>) -> usize {
        let (Some(post), len @ 1..) = (post, self.len) else {
            return 0;
        };
        let entries = self.entries.as_mut_ptr();
        let (mut first, mut refused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the indices are in bounds, and the provider keeps no pointer into the chain.
        let taken = unsafe {
            for entry in (0..len).rev().map(|index| entries.add(index)) {
                (*entry).0.link(&raw mut (*entry).1, first);
                first = &raw mut (*entry).0;
            }
            match post(pair.as_ptr(), first, &mut refused) {
                0 => len,
                _ => (0..len)
                    .find(|&index| &raw mut (*entries.add(index)).0 == refused)
                    .unwrap_or(0),
            }
        };
        if taken < len {
            self.entries[..len].rotate_left(taken);
        }
        self.len -= taken;
        taken
    }
}
