//! The blocks that a thread has freed last. With them, a call that allocates the same lists each
//! time does not take the heap's lock.

use std::alloc::Layout;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::hook_guard::Thread;
use super::thread_variable::thread_variable;

/// A poll of some hundreds of sockets grows its two lists through about as many sizes.
const SLOTS: usize = 16;
const LARGEST: usize = 32 << 10;
/// dlmalloc treats all alignments up to this alike.
const ALIGNMENT: usize = 16;

struct Cache {
    is_open: Cell<bool>,
    /// Each with its size, which is 0 in an empty slot.
    blocks: [Cell<(*mut u8, usize)>; SLOTS],
    next_evicted: Cell<usize>,
}

thread_variable!(sockaccel_block_cache: Cache);

fn cache() -> &'static Cache {
    // SAFETY: zeros are a valid `Cache`, and it is not `Sync`, so it stays on this thread.
    unsafe { &*sockaccel_block_cache() }
}

fn cache_for(layout: Layout) -> Option<&'static Cache> {
    let fits = layout.size() <= LARGEST && layout.align() <= ALIGNMENT;
    Some(cache()).filter(|cache| cache.is_open.get() && fits)
}

fn with_layout((block, size): (*mut u8, usize)) -> Option<(*mut u8, Layout)> {
    let layout = Layout::from_size_align(size, ALIGNMENT).ok();
    layout.filter(|_| size > 0).map(|layout| (block, layout))
}

/// Gives the calling thread a cache. It needs a side stack, whose release closes it.
pub fn open() {
    (cache().is_open).set(Thread::current().side_stack.load(Relaxed) != 0);
}

pub(super) fn close(free: impl Fn(*mut u8, Layout)) {
    cache().is_open.set(false);
    let held = (cache().blocks.iter()).filter_map(|slot| with_layout(slot.take()));
    held.for_each(|(block, layout)| free(block, layout));
}

#[inline]
pub(super) fn take(layout: Layout) -> Option<*mut u8> {
    let mut slots = cache_for(layout)?.blocks.iter();
    Some(slots.find(|slot| slot.get().1 == layout.size())?.take().0)
}

/// Gives the block that has to be freed in its place, which may be the same.
#[inline]
pub(super) fn exchange(block: *mut u8, layout: Layout) -> Option<(*mut u8, Layout)> {
    let Some(cache) = cache_for(layout) else {
        return Some((block, layout));
    };
    let evicted = || (cache.next_evicted).replace((cache.next_evicted.get() + 1) % SLOTS);
    let empty = cache.blocks.iter().position(|slot| slot.get().1 == 0);
    with_layout(cache.blocks[empty.unwrap_or_else(evicted)].replace((block, layout.size())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_block_comes_out_once_and_with_its_size() {
        let block = |size| std::ptr::without_provenance_mut::<u8>(size * ALIGNMENT);
        let layout = |size| Layout::from_size_align(size, ALIGNMENT).unwrap();
        assert_eq!(exchange(block(1), layout(1)), Some((block(1), layout(1))));
        cache().is_open.set(true);
        let freed = (1..=SLOTS + 1).filter_map(|size| exchange(block(size), layout(size)));
        assert_eq!(Vec::from_iter(freed), [(block(1), layout(1))]);
        assert_eq!([take(layout(2)), take(layout(2))], [Some(block(2)), None]);
        let closed = Cell::new(0);
        close(|it, layout| closed.set(closed.get() + usize::from(it == block(layout.size()))));
        assert_eq!((closed.get(), take(layout(3))), (SLOTS - 1, None));
    }
}
