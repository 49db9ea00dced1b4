//! Copying a payload between the program's buffer and a queue.

use std::ptr;

use super::mapping::PAGE;

/// Up to this length, glibc copies with vectors and not with `rep movsb`.
const PIECE: usize = 2048;

/// The same as [`ptr::copy_nonoverlapping`], and with its conditions.
///
/// On AMD's family 25, `rep movsb` is 16 times slower if the target's place in a page is just past
/// the source's. That is a common case, since malloc puts a large buffer 16 bytes into a page.
///
/// # Safety
/// `source` must be readable and `target` writable for `len` bytes, and they must not overlap.
#[inline(always)]
pub unsafe fn payload(source: *const u8, target: *mut u8, len: usize) {
    let is_just_past = || (1..64).contains(&(target.addr().wrapping_sub(source.addr()) % PAGE));
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        match len > PIECE && is_just_past() {
            true => in_pieces(source, target, len),
            false => ptr::copy_nonoverlapping(source, target, len),
        }
    }
}

/// # Safety
/// As for [`payload`].
#[cold]
#[inline(never)]
unsafe fn in_pieces(source: *const u8, target: *mut u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: the piece lies within both ranges.
        unsafe { ptr::copy_nonoverlapping(source.add(at), target.add(at), PIECE.min(len - at)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_its_bytes_at_any_distance() {
        let before = Vec::from_iter((0..8 * PAGE).map(|at| (at % 251) as u8));
        for distance in [0, 1, 16, 63, 64, PAGE - 1].map(|past| 3 * PAGE + past) {
            for len in [0, 1, PIECE, PIECE + 1, 2 * PIECE, 3 * PAGE - 1] {
                let (mut copied, mut expected) = (before.clone(), before.clone());
                expected.copy_within(..len, distance);
                let start = copied.as_mut_ptr();
                // SAFETY: both ranges are within the vector, and `len` is less than their distance.
                unsafe { payload(start, start.add(distance), len) };
                assert!(copied == expected, "{len} bytes at {distance}");
            }
        }
    }
}
