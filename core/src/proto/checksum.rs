//! The Internet checksum (RFC 1071).

/// A one's complement sum of words in the machine's byte order, with its carries not yet folded.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum(u128);

/// From this length on, vectors make up for the call.
const SHORTEST_FOR_VECTORS: usize = 128;

/// A chain of carries cannot be vectorised. These two sums have none, and the compiler does both in
/// vector registers.
#[inline(never)]
fn sum_of_halves(words: &[[u8; 8]]) -> u128 {
    let (mut wrapped, mut high) = (0u64, 0u64);
    for &word in words {
        wrapped = wrapped.wrapping_add(u64::from_ne_bytes(word));
        high += u64::from_ne_bytes(word) >> 32;
    }
    let low = wrapped.wrapping_sub(high << 32);
    u128::from(low) + u128::from(high)
}

impl Sum {
    /// The pseudo-header of UDP or TCP, less the length.
    #[inline(always)]
    pub fn of_pseudo_header(addresses: &[u8], protocol: u8) -> Self {
        Self::default().with(addresses).with_number(protocol.into())
    }

    /// Adds bytes that start at an even offset.
    #[inline(always)]
    pub fn with(mut self, bytes: &[u8]) -> Self {
        let (words, mut rest) = bytes.as_chunks();
        self.0 += match bytes.len() {
            SHORTEST_FOR_VECTORS.. => sum_of_halves(words),
            _ => (words
                .iter()
                .map(|&word| u128::from(u64::from_ne_bytes(word))))
            .sum(),
        };
        if let Some((&word, after)) = rest.split_first_chunk() {
            self.0 += u128::from(u32::from_ne_bytes(word));
            rest = after;
        }
        if let Some((&word, after)) = rest.split_first_chunk() {
            self.0 += u128::from(u16::from_ne_bytes(word));
            rest = after;
        }
        if let [last] = *rest {
            self.0 += u128::from(u16::from_ne_bytes([last, 0]));
        }
        self
    }

    #[inline(always)]
    pub fn with_number(self, number: u16) -> Self {
        Self(self.0 + u128::from(number.to_be()))
    }

    /// The sum as it is on the wire.
    #[inline(always)]
    pub fn folded(self) -> [u8; 2] {
        let (sum, carry) = (self.0 as u64).overflowing_add((self.0 >> 64) as u64);
        let sum = sum + u64::from(carry);
        // Adding a number to its own halves swapped leaves their end-around sum in the top half.
        let sum = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
        ((sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16).to_ne_bytes()
    }

    /// What belongs in a checksum field that was summed as zero.
    #[inline(always)]
    pub fn checksum(self) -> [u8; 2] {
        self.folded().map(|byte| !byte)
    }

    /// Whether bytes that include their checksum add up.
    #[inline(always)]
    pub fn is_valid(self) -> bool {
        self.folded() == [0xff; 2]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_the_rfc(bytes: &[u8]) -> [u8; 2] {
        let add = |sum: u16, pair: &[u8]| {
            let word = u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        };
        bytes.chunks(2).fold(0, add).to_be_bytes()
    }

    #[test]
    fn every_length_and_alignment_adds_up_as_in_the_rfc() {
        let mut random = vec![0; 1 << 16];
        fastrand::Rng::with_seed(1).fill(&mut random);
        for bytes in [random, vec![0xff; 1 << 16], vec![0; 1 << 16]] {
            for len in (0..400).chain([1460, 9001, 65_500]) {
                for part in (0..16).map(|start| &bytes[start..][..len]) {
                    assert_eq!(
                        Sum::default().with(part).folded(),
                        by_the_rfc(part),
                        "{len}"
                    );
                }
            }
        }
    }
}
