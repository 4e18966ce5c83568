//! What a reduction must give, worked out with `half` an element at a time.

use gpuferry::half::{bf16, f16};
use gpuferry::{Reducible, Reduction, bytemuck};

pub const REDUCTIONS: [Reduction; 3] = [Reduction::Sum, Reduction::Min, Reduction::Max];

pub trait Element: Reducible + Sync {
    /// As the kernel numbers the types.
    const NUMBER: u32;
    fn reduce(elements: &[Self], reduction: Reduction) -> Self;
}

impl Element for i32 {
    const NUMBER: u32 = 3;

    fn reduce(elements: &[Self], reduction: Reduction) -> Self {
        let combine = match reduction {
            Reduction::Sum => i32::wrapping_add,
            Reduction::Min => i32::min,
            _ => i32::max,
        };
        elements.iter().copied().reduce(combine).unwrap()
    }
}

/// `None` for a NaN.
fn of_floats(floats: impl Iterator<Item = f32> + Clone, reduction: Reduction) -> Option<f32> {
    let result = match reduction {
        _ if floats.clone().any(f32::is_nan) => None,
        Reduction::Sum => floats.reduce(|a, b| a + b),
        Reduction::Min => floats.min_by(f32::total_cmp),
        _ => floats.max_by(f32::total_cmp),
    };
    result.filter(|result| !result.is_nan())
}

impl Element for f32 {
    const NUMBER: u32 = 0;

    fn reduce(elements: &[Self], reduction: Reduction) -> Self {
        of_floats(elements.iter().copied(), reduction).unwrap_or(f32::from_bits(0x7fff_ffff))
    }
}

impl Element for f16 {
    const NUMBER: u32 = 1;

    fn reduce(elements: &[Self], reduction: Reduction) -> Self {
        of_floats(elements.iter().map(|element| element.to_f32()), reduction)
            .map_or(f16::from_bits(0x7fff), f16::from_f32)
    }
}

impl Element for bf16 {
    const NUMBER: u32 = 2;

    fn reduce(elements: &[Self], reduction: Reduction) -> Self {
        of_floats(elements.iter().map(|element| element.to_f32()), reduction)
            .map_or(bf16::from_bits(0x7fff), bf16::from_f32)
    }
}

pub fn reduced<T: Element>(inputs: &[Vec<T>], reduction: Reduction) -> Vec<T> {
    let mut column = Vec::new();
    let mut result = Vec::new();
    for index in 0..inputs[0].len() {
        column.clear();
        column.extend(inputs.iter().map(|input| input[index]));
        result.push(T::reduce(&column, reduction));
    }
    result
}

/// Random elements. Most are of like size, so that the order of a sum matters, and the rest are any
/// bits at all, or made of the bytes of zeros, infinities and NaNs.
pub fn random_elements<T: Element>(random: &mut fastrand::Rng, len: usize) -> Vec<T> {
    let mut elements = vec![T::zeroed(); len];
    random.fill(bytemuck::cast_slice_mut(&mut elements));
    for (index, element) in elements.iter_mut().enumerate() {
        let bytes = bytemuck::bytes_of_mut(element);
        match index % 8 {
            0 => {}
            1 => bytes.fill_with(|| {
                random
                    .choice([0, 0, 0, 0x80, 0x80, 0x7c, 0x7f, 0xff])
                    .unwrap()
            }),
            _ => bytes[size_of::<T>() - 1] = bytes[size_of::<T>() - 1] & 0x83 | 0x3c,
        }
    }
    elements
}

pub fn have_the_same_bits<T: Element>(a: &[T], b: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(a) == bytemuck::cast_slice::<T, u8>(b)
}
