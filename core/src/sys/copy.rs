//! Copying a payload between the program's buffer and a queue.

use super::fault_guard::sockaccel_copy;
use super::mapping::PAGE;

/// Up to this length, glibc copies with vectors and not with `rep movsb`.
const PIECE: usize = 2048;

/// Copies, and says whether it got to the end: either range may be a bad buffer of the program's.
///
/// On AMD's family 25, `rep movsb` is 16 times slower if the target's place in a page is just past
/// the source's. That is a common case, since malloc puts a large buffer 16 bytes into a page.
///
/// # Safety
/// Whatever is mapped at `target` must be the caller's to write, and not overlap `source`.
#[inline(always)]
pub unsafe fn payload(source: *const u8, target: *mut u8, len: usize) -> bool {
    let is_just_past = || (1..64).contains(&(target.addr().wrapping_sub(source.addr()) % PAGE));
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        match len > PIECE && is_just_past() {
            true => in_pieces(source, target, len),
            false => sockaccel_copy(target, source, len),
        }
    }
}

/// # Safety
/// As for [`payload`].
#[cold]
#[inline(never)]
unsafe fn in_pieces(source: *const u8, target: *mut u8, len: usize) -> bool {
    // SAFETY: each piece lies within both ranges.
    (0..len)
        .step_by(PIECE)
        .all(|at| unsafe { sockaccel_copy(target.add(at), source.add(at), PIECE.min(len - at)) })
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
                assert!(unsafe { payload(start, start.add(distance), len) });
                assert!(copied == expected, "{len} bytes at {distance}");
            }
        }
    }
}
