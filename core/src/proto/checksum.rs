//! The Internet checksum (RFC 1071).

/// A one's complement sum of words in the machine's byte order, with its carries not yet folded.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum(u128);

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
        for &word in words {
            self.0 += u128::from(u64::from_ne_bytes(word));
        }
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
