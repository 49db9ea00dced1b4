//! The two directions of a socket.

use std::ops::{Index, IndexMut};

use crate::sys::poll::{Events, READABLE, WRITABLE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Receive,
    Send,
}

impl Direction {
    #[inline]
    pub fn events(self) -> Events {
        match self {
            Self::Receive => READABLE,
            Self::Send => WRITABLE,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct EachWay<T>(pub [T; 2]);

impl<T> Index<Direction> for EachWay<T> {
    type Output = T;

    #[inline]
    fn index(&self, direction: Direction) -> &T {
        &self.0[direction as usize]
    }
}

impl<T> IndexMut<Direction> for EachWay<T> {
    #[inline]
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        &mut self.0[direction as usize]
    }
}
