//! The checksum that is compared at the two ends of a link. kernels/checksum.cuh gives the same values.
//!
//! Every byte has a *position*. Four bytes make a 32-bit word, which is multiplied by an odd 32-bit weight that its position
//! gives, and the checksum is the sum of those products, modulo 2⁶⁴.
//!
//! - One wrong word always changes it, since no product wraps.
//! - The weights look random, so other damage goes unseen about once in 2³¹ times. That takes in bytes that are right but in the
//!   wrong place, unless they are a multiple of 16 GiB from it, where the weights repeat. It is no defence against forgery.
//! - It is a sum, so the two ends may cut the bytes up differently, and take the pieces in any order.

fn weight_of(word_index: u32) -> u64 {
    let mixed = word_index.wrapping_mul(0x9e37_79b1);
    let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b);
    ((mixed ^ mixed >> 16) | 1).into()
}

#[inline(always)]
fn of_words(words: &[[u8; 4]], first_index: u32) -> u64 {
    let product = |(index, &word): (usize, &[u8; 4])| {
        u64::from(u32::from_le_bytes(word)) * weight_of(first_index.wrapping_add(index as u32))
    };
    words
        .iter()
        .enumerate()
        .map(product)
        .fold(0, u64::wrapping_add)
}

/// The compiler can then take eight words at a time.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn of_words_with_avx2(words: &[[u8; 4]], first_index: u32) -> u64 {
    of_words(words, first_index)
}

fn of_many_words(words: &[[u8; 4]], first_index: u32) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: this CPU has AVX2.
        return unsafe { of_words_with_avx2(words, first_index) };
    }
    of_words(words, first_index)
}

/// `position` is the first byte's.
pub(crate) fn checksum(bytes: &[u8], position: u64) -> u64 {
    let index_after = |bytes: usize| (position.wrapping_add(bytes as u64) / 4) as u32;
    let (head, rest) = bytes.split_at(bytes.len().min(position.wrapping_neg() as usize % 4));
    let (words, tail) = rest.as_chunks();
    let (mut first, mut last) = ([0; 4], [0; 4]);
    first[position as usize % 4..][..head.len()].copy_from_slice(head);
    last[..tail.len()].copy_from_slice(tail);
    of_words(&[first], index_after(0))
        .wrapping_add(of_many_words(words, index_after(head.len())))
        .wrapping_add(of_words(&[last], index_after(bytes.len() - tail.len())))
}
