//! The checksum that gpuferry's kernels compute, and the tallies to which they add it.

use bytemuck::{Pod, Zeroable};

use crate::model::memory::Memory;

const FIRST_MULTIPLIER: u32 = 0x9e37_79b1;
const SECOND_MULTIPLIER: u32 = 0x85eb_ca6b;

/// Where a kernel adds the checksum of some bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Summed {
    /// The address of a row of tallies, and a bit for each that is added to.
    pub row: u64,
    pub peers: u64,
    /// Of the first byte.
    pub position: u64,
}

impl Summed {
    /// The addresses of its tallies.
    pub(super) fn tallies(self) -> impl Iterator<Item = u64> {
        let peers = (0..64).filter(move |peer| self.peers >> peer & 1 == 1);
        peers.map(move |peer| self.row + 8 * peer)
    }

    /// `bytes` begin so far after the first.
    pub(super) fn add(self, memory: &mut Memory, offset: u64, bytes: &[u8]) {
        if self.peers != 0 {
            self.add_sum(memory, checksum(bytes, self.position.wrapping_add(offset)));
        }
    }

    pub(super) fn add_sum(self, memory: &mut Memory, sum: u64) {
        for tally in self.tallies() {
            let earlier = read_word(memory, tally);
            write_word(memory, tally, earlier.wrapping_add(sum));
        }
    }
}

pub(super) fn read_word(memory: &mut Memory, address: u64) -> u64 {
    let mut word = [0; 8];
    memory.read(address, &mut word);
    u64::from_le_bytes(word)
}

pub(super) fn write_word(memory: &mut Memory, address: u64, word: u64) {
    memory.write(address, &word.to_le_bytes());
}

fn byte_by_byte(bytes: &[u8], position: u64) -> u64 {
    let mut sum = 0_u64;
    for (offset, &byte) in (0..).zip(bytes) {
        let position = position.wrapping_add(offset);
        let mixed = ((position / 4) as u32).wrapping_mul(FIRST_MULTIPLIER);
        let mixed = (mixed ^ mixed >> 15).wrapping_mul(SECOND_MULTIPLIER);
        let weight = (mixed ^ mixed >> 16) | 1;
        sum = sum.wrapping_add((u64::from(byte) << (8 * (position % 4))) * u64::from(weight));
    }
    sum
}

/// Tests sum gigabytes, in builds that the compiler does not vectorise.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn eight_words_at_a_time(vectors: &[[u8; 32]], first_word: u32) -> u64 {
    use std::arch::x86_64::*;
    let all = |word: u32| _mm256_set1_epi32(word as i32);
    let indices = _mm256_add_epi32(all(first_word), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    let mut spread = _mm256_mullo_epi32(indices, all(FIRST_MULTIPLIER));
    let (step, second, one) = (
        all(FIRST_MULTIPLIER.wrapping_mul(8)),
        all(SECOND_MULTIPLIER),
        all(1),
    );
    let mut sums = _mm256_setzero_si256();
    for &vector in vectors {
        let words: __m256i = bytemuck::cast(vector);
        let mixed = _mm256_xor_si256(spread, _mm256_srli_epi32(spread, 15));
        let mixed = _mm256_mullo_epi32(mixed, second);
        let weights = _mm256_or_si256(_mm256_xor_si256(mixed, _mm256_srli_epi32(mixed, 16)), one);
        let odd = _mm256_mul_epu32(_mm256_srli_epi64(words, 32), _mm256_srli_epi64(weights, 32));
        sums = _mm256_add_epi64(
            sums,
            _mm256_add_epi64(_mm256_mul_epu32(words, weights), odd),
        );
        spread = _mm256_add_epi32(spread, step);
    }
    let sums: [u64; 4] = bytemuck::cast(sums);
    sums.into_iter().fold(0, u64::wrapping_add)
}

pub(super) fn checksum(bytes: &[u8], position: u64) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let (head, rest) = bytes.split_at(bytes.len().min(position.wrapping_neg() as usize % 4));
        let (vectors, tail) = rest.as_chunks();
        let after = |bytes: usize| position.wrapping_add(bytes as u64);
        // SAFETY: this CPU has AVX2.
        let middle = unsafe { eight_words_at_a_time(vectors, (after(head.len()) / 4) as u32) };
        let ends = byte_by_byte(head, position)
            .wrapping_add(byte_by_byte(tail, after(bytes.len() - tail.len())));
        return middle.wrapping_add(ends);
    }
    byte_by_byte(bytes, position)
}
