//! Lists of work requests.

use std::ptr;

use super::bindings as c;
use super::queue_pair::QueuePair;

/// A work request for one buffer.
pub trait Request: Sized {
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
pub struct Chain<R>(Vec<(R, c::ibv_sge)>);

impl<R: Request> Chain<R> {
    pub fn with_capacity(capacity: u32) -> Self {
        Self(Vec::with_capacity(capacity as usize))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn push(&mut self, request: R, segment: c::ibv_sge) {
        self.0.push((request, segment));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Posts with one doorbell, and says how many requests were taken. The others stay.
    ///
    /// # Safety
    /// Each request must be inline, or name a buffer of the pair's pool that nothing else uses.
    #[inline]
    pub unsafe fn post(&mut self, pair: &QueuePair, post: Option<Post<R>>) -> usize {
        let (Some(post), len @ 1..) = (post, self.0.len()) else {
            return 0;
        };
        let entries = self.0.as_mut_ptr();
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
        self.0.drain(..taken);
        taken
    }
}
