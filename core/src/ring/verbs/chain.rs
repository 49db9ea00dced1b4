//! Lists of work requests.

use std::mem::offset_of;
use std::ptr;

use zerocopy::FromZeros;

use super::bindings as c;
use super::queue_pair::QueuePair;

/// A work request for one buffer.
pub trait Request: FromZeros {
    fn set_segment(&mut self, segment: *mut c::ibv_sge);

    fn set_next(&mut self, next: *mut Self);
}

macro_rules! request {
    ($($type:ty),*) => {$(
        impl Request for $type {
            fn set_segment(&mut self, segment: *mut c::ibv_sge) {
                (self.sg_list, self.num_sge) = (segment, 1);
            }

            #[inline(always)]
            fn set_next(&mut self, next: *mut Self) {
                self.next = next;
            }
        }
    )*};
}

request!(c::ibv_send_wr, c::ibv_recv_wr);

type Post<R> = unsafe extern "C" fn(*mut c::ibv_qp, *mut R, *mut *mut R) -> std::ffi::c_int;

/// Work requests that are waiting to be posted together.
pub struct Chain<R> {
    /// Each request points to its own segment and to the next request, so a post only ends the list.
    entries: Vec<(R, c::ibv_sge)>,
    len: usize,
}

impl<R: Request> Chain<R> {
    pub fn with_capacity(capacity: u32) -> Self {
        let entries = (0..capacity)
            .map(|_| (R::new_zeroed(), c::ibv_sge::new_zeroed()))
            .collect();
        let mut chain = Self { entries, len: 0 };
        chain.link(capacity as usize);
        chain
    }

    fn link(&mut self, count: usize) {
        let first = self.entries.as_mut_ptr();
        for entry in (0..count).map(|index| first.wrapping_add(index)) {
            // SAFETY: it is one of the entries. No list reaches past the last.
            unsafe {
                (*entry).0.set_segment(&raw mut (*entry).1);
                (*entry).0.set_next(Self::request(entry.wrapping_add(1)));
            }
        }
    }

    #[inline(always)]
    fn request(entry: *mut (R, c::ibv_sge)) -> *mut R {
        entry
            .wrapping_byte_add(offset_of!((R, c::ibv_sge), 0))
            .cast()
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
        let (first, mut refused) = (self.entries.as_mut_ptr(), ptr::null_mut());
        // SAFETY: `len` is in bounds, and the provider keeps no pointer into the chain.
        let error = unsafe {
            let last = Self::request(first.add(len - 1));
            (*last).set_next(ptr::null_mut());
            let error = post(pair.as_ptr(), Self::request(first), &mut refused);
            (*last).set_next(Self::request(first.add(len)));
            error
        };
        match error {
            0 => std::mem::take(&mut self.len),
            _ => self.keep_from(refused),
        }
    }

    /// Drops the requests before `refused`, and says how many those were.
    #[cold]
    fn keep_from(&mut self, refused: *mut R) -> usize {
        let queued = &mut self.entries[..self.len];
        let taken = queued.iter().position(|entry| ptr::eq(&entry.0, refused));
        let taken = taken.unwrap_or(0);
        queued.rotate_left(taken);
        self.link(self.len);
        self.len -= taken;
        taken
    }
}
