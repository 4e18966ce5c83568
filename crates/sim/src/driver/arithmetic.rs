//! The reduce kernel's argument, and the bits that the kernel computes from it.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::checksum::Summed;
use crate::model::memory::Memory;

pub(super) const F32: u32 = 0;
const F16: u32 = 1;
const BF16: u32 = 2;
const I32: u32 = 3;
const F64: u32 = 4;
const I8: u32 = 5;
const U8: u32 = 6;
const U32: u32 = 7;
const I64: u32 = 8;
pub(super) const U64: u32 = 9;

const SUM: u32 = 0;
const MIN: u32 = 1;
const MAX: u32 = 2;
const AVERAGE: u32 = 3;
pub(super) const PRODUCT: u32 = 4;

/// The kernel's one argument.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Reduce {
    pub dst: u64,
    /// Of each input.
    pub bytes: u64,
    pub number: u32,
    pub reduction: u32,
    pub count: u64,
    pub srcs: [u64; 16],
    /// For each input, and then for the result.
    pub summed: [Summed; 17],
}

impl Reduce {
    pub(super) fn inputs(&self) -> &[u64] {
        &self.srcs[..self.count as usize]
    }

    fn element_bytes(&self) -> u64 {
        element_bytes(self.number)
    }

    pub(super) fn is_valid(&self) -> bool {
        let is_whole =
            |src: &u64| (src | self.dst | self.bytes).is_multiple_of(self.element_bytes());
        // One thread reads and writes each byte, so only an exact overlap is safe.
        let is_apart = |&src: &u64| src == self.dst || src.abs_diff(self.dst) >= self.bytes;
        (1..=16).contains(&self.count)
            && self.bytes > 0
            && self.number <= U64
            && self.reduction <= PRODUCT
            && self
                .inputs()
                .iter()
                .all(|src| is_whole(src) && is_apart(src))
    }

    /// It stores only the first `stored` bytes of the result. The links from its inputs do what `on_the_way` does to their bytes.
    pub(super) fn run(
        &self,
        memory: &mut Memory,
        stored: u64,
        mut on_the_way: impl FnMut(usize, u64, &mut [u8]),
    ) {
        const STEP: u64 = 64 << 10;
        let combination = Combination {
            number: self.number,
            reduction: self.reduction,
            divisor: self.count,
            takes_partial: false,
            gives_partial: false,
        };
        for start in (0..self.bytes).step_by(STEP as usize) {
            let len = (self.bytes - start).min(STEP);
            let read = |(index, &src): (usize, &u64)| {
                let mut input = vec![0; len as usize];
                memory.read(src + start, &mut input);
                on_the_way(index, start, &mut input);
                self.summed[index].add(memory, start, &input);
                input
            };
            let result =
                combination.of(&Vec::from_iter(self.inputs().iter().enumerate().map(read)));
            self.summed[16].add(memory, start, &result);
            memory.write(
                self.dst + start,
                &result[..stored.saturating_sub(start).min(len) as usize],
            );
        }
    }
}

pub(super) fn element_bytes(number: u32) -> u64 {
    match number {
        I8 | U8 => 1,
        F16 | BF16 => 2,
        F64 | I64 | U64 => 8,
        _ => 4,
    }
}

/// How many times as wide as an element of this type its partial result is.
pub(super) fn widening(number: u32) -> u64 {
    if matches!(number, F16 | BF16) { 2 } else { 1 }
}

/// One step of a reduction, which may begin or end with partial results.
pub(super) struct Combination {
    pub number: u32,
    pub reduction: u32,
    /// Of an average.
    pub divisor: u64,
    pub takes_partial: bool,
    pub gives_partial: bool,
}

fn elements_of<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes
        .chunks_exact(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
}

impl Combination {
    pub fn of(&self, inputs: &[Vec<u8>]) -> Vec<u8> {
        let combine = match self.number {
            F32 => Self::combine::<f32>,
            F16 => Self::combine::<f16>,
            BF16 => Self::combine::<bf16>,
            I32 => Self::combine::<i32>,
            F64 => Self::combine::<f64>,
            I8 => Self::combine::<i8>,
            U8 => Self::combine::<u8>,
            U32 => Self::combine::<u32>,
            I64 => Self::combine::<i64>,
            _ => Self::combine::<u64>,
        };
        combine(self, inputs)
    }

    fn combine<E: Element>(&self, inputs: &[Vec<u8>]) -> Vec<u8> {
        let mut partials: Vec<E::Partial> = match self.takes_partial {
            true => elements_of(&inputs[0]).collect(),
            false => elements_of(&inputs[0]).map(E::widen).collect(),
        };
        for input in &inputs[1..] {
            for (partial, element) in partials.iter_mut().zip(elements_of::<E>(input)) {
                *partial = partial.combine(element.widen(), self.reduction);
            }
        }
        if self.gives_partial {
            return bytemuck::cast_slice(&partials).to_vec();
        }
        let conclude = |partial: E::Partial| match self.reduction {
            AVERAGE => E::narrow(partial.divide(self.divisor)),
            _ => E::narrow(partial),
        };
        bytemuck::cast_slice(&Vec::from_iter(partials.into_iter().map(conclude))).to_vec()
    }
}

trait Element: Pod {
    type Partial: Partial;
    fn widen(self) -> Self::Partial;
    fn narrow(partial: Self::Partial) -> Self;
}

/// A type in which elements are combined.
trait Partial: Pod {
    fn combine(self, next: Self, reduction: u32) -> Self;
    fn divide(self, count: u64) -> Self;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Element for $integer {
            type Partial = Self;

            fn widen(self) -> Self {
                self
            }

            fn narrow(partial: Self) -> Self {
                partial
            }
        }

        impl Partial for $integer {
            fn combine(self, next: Self, reduction: u32) -> Self {
                match reduction {
                    SUM | AVERAGE => self.wrapping_add(next),
                    MIN => self.min(next),
                    MAX => self.max(next),
                    _ => self.wrapping_mul(next),
                }
            }

            fn divide(self, count: u64) -> Self {
                self / count as Self
            }
        }
    )*};
}
integers!(i8, u8, i32, u32, i64, u64);

macro_rules! float_partials {
    ($($float:ty),*) => {$(
        impl Partial for $float {
            fn combine(self, next: Self, reduction: u32) -> Self {
                match reduction {
                    SUM | AVERAGE => self + next,
                    PRODUCT => self * next,
                    _ if self.is_nan() || next.is_nan() => Self::NAN,
                    MIN => std::cmp::min_by(self, next, Self::total_cmp),
                    _ => std::cmp::max_by(self, next, Self::total_cmp),
                }
            }

            fn divide(self, count: u64) -> Self {
                self / count as Self
            }
        }
    )*};
}
float_partials!(f32, f64);

/// Each float has its partial type, the rounding from that, and the bits of the one NaN that results have.
macro_rules! floats {
    ($($float:ty: $partial:ty, $round:path, $nan:literal;)*) => {$(
        impl Element for $float {
            type Partial = $partial;

            fn widen(self) -> $partial {
                self.into()
            }

            fn narrow(partial: $partial) -> Self {
                if partial.is_nan() { Self::from_bits($nan) } else { $round(partial) }
            }
        }
    )*};
}
floats! {
    f16: f32, f16::from_f32, 0x7fff;
    bf16: f32, bf16::from_f32, 0x7fff;
    f32: f32, f32::from, 0x7fff_ffff;
    f64: f64, f64::from, 0x7fff_ffff_ffff_ffff;
}
