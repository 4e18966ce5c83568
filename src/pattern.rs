//! Test bytes that depend on their offset, and are never the same twice.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    seed: u64,
}

impl Pattern {
    pub fn fresh() -> Self {
        Self::seeded(fastrand::u64(..))
    }

    pub fn seeded(seed: u64) -> Self {
        Self { seed }
    }

    pub fn word(self, index: usize) -> [u8; 8] {
        let mixed = (self.seed.wrapping_add(index as u64)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
        (mixed ^ (mixed >> 32)).to_le_bytes()
    }

    /// Writes the pattern's bytes from `offset` on.
    pub fn write(self, offset: usize, out: &mut [u8]) {
        let (head, rest) = out.split_at_mut(out.len().min(offset.wrapping_neg() % 8));
        head.copy_from_slice(&self.word(offset / 8)[offset % 8..][..head.len()]);
        let (words, tail) = rest.as_chunks_mut::<8>();
        let first = offset.div_ceil(8);
        for (word, index) in words.iter_mut().zip(first..) {
            *word = self.word(index);
        }
        tail.copy_from_slice(&self.word(first + words.len())[..tail.len()]);
    }

    pub fn to_vec(self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.write(offset, &mut bytes);
        bytes
    }
}

/// Where two runs of bytes first differ.
pub(crate) fn first_difference(a: &[u8], b: &[u8]) -> Option<usize> {
    if a == b {
        None
    } else {
        Some(a.iter().zip(b).take_while(|(a, b)| a == b).count())
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn any_part_is_the_same_as_that_part_of_the_whole() {
        let pattern = Pattern::fresh();
        let whole = pattern.to_vec(0, 40);
        for (start, end) in (0..=40).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            assert_eq!(pattern.to_vec(start, end - start), whole[start..end]);
        }
        assert_ne!(whole, Pattern::fresh().to_vec(0, 40));
    }
}
