//! A queue of bytes that grows on demand, and that can be written beyond its end.

const SMALLEST_CAPACITY: usize = 256;

/// Makes room for this many more bytes, and says whether there was memory for them.
pub type Grow = fn(&mut Vec<u8>, usize) -> bool;

#[derive(Debug)]
pub(super) struct ByteRing {
    bytes: Vec<u8>,
    head: usize,
    len: usize,
    /// It never rounds its capacity up beyond this.
    ceiling: usize,
    pub grow_with: Grow,
}

impl ByteRing {
    pub fn new(bytes: Vec<u8>, ceiling: usize) -> Self {
        let len = bytes.len();
        Self {
            bytes,
            head: 0,
            len,
            ceiling,
            grow_with: |bytes, additional| bytes.try_reserve_exact(additional).is_ok(),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn spare(&self) -> usize {
        self.bytes.len() - self.len
    }

    /// Makes room for this many bytes after the end, unless memory has run out.
    #[inline(always)]
    pub fn reserve(&mut self, additional: usize) -> bool {
        additional <= self.spare() || self.grow(self.len + additional)
    }

    #[cold]
    fn grow(&mut self, needed: usize) -> bool {
        let ample = needed.next_power_of_two().max(SMALLEST_CAPACITY);
        let capacity = ample.min(self.ceiling).max(needed);
        let additional = capacity - self.bytes.len();
        if !(self.grow_with)(&mut self.bytes, additional) {
            return false;
        }
        self.bytes.rotate_left(self.head);
        self.head = 0;
        self.bytes.resize(capacity, 0);
        true
    }

    /// `offset + len` is within the capacity.
    #[inline(always)]
    pub fn slices(&self, offset: usize, len: usize) -> [&[u8]; 2] {
        let (front, back) = self.bytes.split_at(self.index(offset));
        let first = len.min(back.len());
        [&back[..first], &front[..len - first]]
    }

    /// Reserved room that starts `gap` bytes after the end.
    #[inline(always)]
    pub fn room(&mut self, gap: usize, len: usize) -> [&mut [u8]; 2] {
        let start = self.index(self.len + gap);
        let (front, back) = self.bytes.split_at_mut(start);
        let first = len.min(back.len());
        [&mut back[..first], &mut front[..len - first]]
    }

    /// Moves the end over room that has been filled.
    #[inline(always)]
    pub fn extend(&mut self, len: usize) {
        self.len += len;
    }

    #[inline(always)]
    pub fn discard(&mut self, len: usize) {
        self.head = self.index(len);
        self.len -= len;
    }

    /// Lets an empty ring use the same cache lines again. What lies beyond the end is lost.
    #[inline(always)]
    pub fn rewind_if_empty(&mut self) {
        if self.len == 0 {
            self.head = 0;
        }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.slices(0, self.len).concat()
    }

    /// Needs no memory.
    pub fn into_vec(mut self) -> Vec<u8> {
        let first = self.slices(0, self.len)[0].len();
        match first == self.len {
            true => self.bytes.copy_within(self.head..self.head + first, 0),
            false => self.bytes.rotate_left(self.head),
        }
        self.bytes.truncate(self.len);
        self.bytes
    }

    #[inline(always)]
    fn index(&self, offset: usize) -> usize {
        let index = self.head + offset;
        index.checked_sub(self.bytes.len()).unwrap_or(index)
    }
}
