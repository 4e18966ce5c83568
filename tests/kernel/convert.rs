//! The convert kernel: its products, and its 8-bit floats.

use gpuferry::Reduction;
use gpuferry::bytemuck::{self, Pod};

use crate::kernel_arguments::ConvertArguments;
use crate::support::reductions::*;
use crate::{for_each_element, launch, support};

/// Converts the first `len` elements of each of `src`'s rows, and checks that nothing is written after them.
fn convert<S: Pod, D: Pod>(
    src: &[S],
    [rows, len]: [usize; 2],
    arguments: ConvertArguments,
) -> Vec<D> {
    let mut dst: Vec<D> =
        bytemuck::pod_collect_to_vec(&support::random((rows * len + 1) * size_of::<D>()));
    let guard = dst[rows * len];
    let arguments = ConvertArguments {
        dst: dst.as_mut_ptr() as u64,
        src: src.as_ptr() as u64,
        row_elements: len as u64,
        rows: rows as u64,
        src_pitch: (size_of_val(src) / rows) as u64,
        ..arguments
    };
    // SAFETY: the rows lie within their vectors, and the callers keep their factors.
    unsafe { launch("launch_convert", &arguments, 2) };
    assert_eq!(
        bytemuck::bytes_of(&dst.pop().unwrap()),
        bytemuck::bytes_of(&guard)
    );
    dst
}

fn between(from: u32, to: u32) -> ConvertArguments {
    ConvertArguments {
        from,
        to,
        ..ConvertArguments::default()
    }
}

fn check_the_convert_kernels_products<T: Element>() {
    let mut random = fastrand::Rng::with_seed(7);
    for (round, factor) in random_elements::<T>(&mut random, 16).iter().enumerate() {
        let (rows, len) = (random.usize(1..4), random.usize(1..1500));
        let src = random_elements::<T>(&mut random, rows * (len + 3));
        let mut bits = [0; 8];
        bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(factor));
        let arguments = ConvertArguments {
            factor_kind: 1 + round as u32 / 8,
            factor: [u64::from_le_bytes(bits), std::ptr::from_ref(factor) as u64][round / 8],
            ..between(T::NUMBER, T::NUMBER)
        };
        let taken = src.chunks(len + 3).flat_map(|row| &row[..len]).copied();
        let wanted = reduced(
            &[taken.collect(), vec![*factor; rows * len]],
            Reduction::Product,
        );
        assert!(have_the_same_bits(
            &convert(&src, [rows, len], arguments),
            &wanted
        ));
    }
}

#[test]
fn the_convert_kernel_multiplies_as_a_product_does() {
    for_each_element!(check_the_convert_kernels_products());
}

#[test]
fn the_convert_kernel_widens_8_bit_floats_exactly_and_narrows_them_to_nearest_even() {
    // Each format's number, its bits of fraction, its bias, and its largest finite element.
    for (format, digits, bias, largest) in [(10, 3, 7, 0x7e_u8), (11, 2, 15, 0x7b)] {
        let value_of = |element: u8| {
            let (exponent, fraction) = (i32::from(element >> digits), element % (1 << digits));
            let whole = fraction + (u8::from(exponent > 0) << digits);
            f32::from(whole) * 2_f32.powi(exponent.max(1) - bias - digits)
        };
        let elements = Vec::from_iter(0..=u8::MAX);
        let widened: Vec<f32> = convert(&elements, [1, 256], between(format, 0));
        let mut cases = vec![(f32::MAX, largest), (f32::INFINITY, largest)];
        for element in 0..=largest {
            let value = value_of(element);
            assert_eq!(widened[usize::from(element)].to_bits(), value.to_bits());
            assert_eq!(
                widened[usize::from(element | 0x80)].to_bits(),
                (-value).to_bits()
            );
            let (middle, next) = (
                (value + value_of(element + 1)) / 2.0,
                largest.min(element + 1),
            );
            let even = if element % 2 == 0 { element } else { next };
            cases.extend([
                (value, element),
                (middle.next_down(), element),
                (middle, even),
                (middle.next_up(), next),
            ]);
        }
        assert!(widened[0x7f].is_nan() && widened[0xff].is_nan());
        cases.extend(
            cases
                .clone()
                .iter()
                .map(|&(value, element)| (-value, element | 0x80)),
        );
        cases.push((-f32::NAN, 0x7f));
        let (values, wanted): (Vec<f32>, Vec<u8>) = cases.into_iter().unzip();
        assert_eq!(
            convert::<_, u8>(&values, [1, values.len()], between(0, format)),
            wanted
        );
    }
}
