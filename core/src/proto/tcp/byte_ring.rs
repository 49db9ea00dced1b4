//! A queue of bytes that grows on demand, and that can be written beyond its end.

const SMALLEST_CAPACITY: usize = 256;

/// Makes room for this many more bytes, and says whether there was memory for them.
pub type Grow = fn(&mut Vec<u8>, usize) -> bool;

/// Bytes that may run past the end of their buffer, and go on at its start. They are cut into
/// slices only for whoever reads them.
#[derive(Clone, Copy, Debug)]
pub struct Wrapped<'a> {
    buffer: &'a [u8],
    head: usize,
    len: usize,
}

impl<'a> Wrapped<'a> {
    /// Neither number is above the buffer's length.
    #[inline(always)]
    pub fn new(buffer: &'a [u8], head: usize, len: usize) -> Self {
        Self { buffer, head, len }
    }

    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "nobody asks")]
    pub fn len(self) -> usize {
        self.len
    }

    /// `offset + len` is within the buffer's length.
    #[inline(always)]
    pub fn slices(self, offset: usize, len: usize) -> [&'a [u8]; 2] {
        let (front, back) = self.buffer.split_at(wrap(self.head + offset, self.buffer));
        match back.get(..len) {
            Some(whole) => [whole, &[]],
            None => [back, &front[..len - back.len()]],
        }
    }
}

#[inline(always)]
fn wrap(index: usize, buffer: &[u8]) -> usize {
    index.checked_sub(buffer.len()).unwrap_or(index)
}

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
        self.all().slices(offset, len)
    }

    #[inline(always)]
    pub fn all(&self) -> Wrapped<'_> {
        Wrapped::new(&self.bytes, self.head, self.len)
    }

    /// Reserved room that starts `gap` bytes after the end.
    #[inline(always)]
    pub fn room(&mut self, gap: usize, len: usize) -> [&mut [u8]; 2] {
        let start = self.index(self.len + gap);
        let (front, back) = self.bytes.split_at_mut(start);
        match len.checked_sub(back.len()) {
            None => [&mut back[..len], &mut []],
            Some(wrapped) => [back, &mut front[..wrapped]],
        }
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
        wrap(self.head + offset, &self.bytes)
    }
}
