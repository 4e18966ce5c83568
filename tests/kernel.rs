//! Runs the kernels' own source on the CPU, compiled as C by the compiler that links Rust.

#[path = "../src/checksum.rs"]
mod checksum;
#[path = "../src/driver/checksum_arguments.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod checksum_arguments;
#[path = "kernel/checksums.rs"]
mod checksums;
#[path = "kernel/convert.rs"]
mod convert;
#[path = "../src/driver/kernel_arguments.rs"]
mod kernel_arguments;
mod support;

use std::sync::Mutex;

use kernel_arguments::*;
use support::kernels::compile;
use support::reductions::*;

const LAUNCHER: &str = r#"
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

#define LAUNCHER(name, kernel, Arguments)                                          \
    unsigned long name(const struct Arguments *arguments, unsigned thread_blocks) { \
        blockDim.x = 256;                                                          \
        gridDim.x = thread_blocks;                                                 \
        for (blockIdx.x = 0; blockIdx.x < thread_blocks; blockIdx.x++)             \
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)         \
                kernel(*arguments);                                                \
        return sizeof(struct Arguments);                                           \
    }
"#;

const COPY_HARNESS: &str = r#"
#include "copy.cu"
LAUNCHER(blocks, gpuferry_copy_blocks, BlockArguments)
LAUNCHER(pieces, gpuferry_copy_pieces, PieceArguments)
LAUNCHER(strided, gpuferry_copy_strided, StridedArguments)
"#;

const REDUCE_HARNESS: &str = r#"
#include "reduce.cu"
LAUNCHER(launch_reduce, gpuferry_reduce, ReduceArguments)
"#;

/// After the alarm come a word with a bit for each coming store that is to be lost, and one that says whether the kernel has trapped.
const CHECKSUM_HARNESS: &str = r#"
static unsigned long long *host;
static void trap(void) { host[2] = 1; }
static void store_and_fence(volatile unsigned long long *word, unsigned long long value) {
    if (!(host[1] & 1)) *word = value;
    host[1] >>= 1;
}
#include "checksum.cu"
static void run(const struct ChecksumArguments arguments) {
    host = (unsigned long long *)arguments.alarm;
    gpuferry_checksum(arguments);
}
LAUNCHER(launch_checksum, run, ChecksumArguments)
"#;

const CONVERT_HARNESS: &str = r#"
#include "convert.cu"
LAUNCHER(launch_convert, gpuferry_convert, ConvertArguments)
"#;

/// # Safety
/// The arguments are that kernel's, and all that they name is allocated.
unsafe fn launch<A>(name: &str, arguments: &A, thread_blocks: usize) {
    // The harness keeps its thread's index in a global.
    static LIBRARIES: [Mutex<Option<libloading::Library>>; 4] = [const { Mutex::new(None) }; 4];
    let harnesses = [
        COPY_HARNESS,
        REDUCE_HARNESS,
        CHECKSUM_HARNESS,
        CONVERT_HARNESS,
    ];
    let which = harnesses
        .iter()
        .position(|harness| harness.contains(&format!("({name},")))
        .unwrap();
    let library = &mut LIBRARIES[which].lock().unwrap();
    // SAFETY: this is the launchers' signature, and the caller vouches for the rest.
    let size = unsafe {
        let launcher = library
            .get_or_insert_with(|| compile(&[LAUNCHER, harnesses[which]]))
            .get::<unsafe extern "C" fn(&A, u32) -> usize>(name);
        launcher.unwrap()(arguments, thread_blocks as u32)
    };
    assert_eq!(size, size_of::<A>());
}

#[test]
fn the_block_kernel_copies_its_blocks_and_nothing_else() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..100 {
        let unit = random.choice([1, 2, 4, 16]).unwrap();
        let (block, count) = (
            unit * random.usize(1..600),
            random.choice([1, 7, MOVES_A_LAUNCH]).unwrap(),
        );
        let (read_at, write_at) = (unit * random.usize(..5), unit * random.usize(..5));
        let src = support::random(read_at + (count + 1) * block);
        let mut dst = support::random(write_at + (count + 1) * block);
        let (mut expected, mut targets) = (dst.clone(), (0..=count).collect::<Vec<_>>());
        random.shuffle(&mut targets);
        let mut moves = [[0; 2]; MOVES_A_LAUNCH];
        for (slot, &to) in moves.iter_mut().zip(&targets[..count]) {
            let from = random.usize(..=count);
            *slot = [from as u32, to as u32];
            expected[write_at + to * block..][..block]
                .copy_from_slice(&src[read_at + from * block..][..block]);
        }
        let arguments = BlockArguments {
            dst: dst[write_at..].as_mut_ptr() as u64,
            src: src[read_at..].as_ptr() as u64,
            block_bytes: block as u64,
            count: count as u64,
            moves,
        };
        // SAFETY: every block lies within its vector.
        unsafe { launch("blocks", &arguments, count) };
        assert!(dst == expected, "{count} blocks of {block} bytes");
    }
}

#[test]
fn the_piece_kernel_copies_its_pieces_and_nothing_else() {
    const ROOM: usize = 8192;
    let mut random = fastrand::Rng::with_seed(4);
    for count in [1, 9, PIECES_A_LAUNCH] {
        let (src, mut dst) = (support::random(2 * ROOM), support::random(count * ROOM));
        let mut expected = dst.clone();
        let mut arguments = PieceArguments {
            count: count as u64,
            dsts: [0; PIECES_A_LAUNCH],
            srcs: [0; PIECES_A_LAUNCH],
            sizes: [0; PIECES_A_LAUNCH],
        };
        for index in 0..count {
            let unit = random.choice([1, 2, 4, 16]).unwrap();
            let (from, to, len) = (
                unit * random.usize(..400),
                index * ROOM + unit * random.usize(..9),
                unit * random.usize(1..500),
            );
            expected[to..][..len].copy_from_slice(&src[from..][..len]);
            arguments.dsts[index] = dst.as_mut_ptr() as u64 + to as u64;
            arguments.srcs[index] = src.as_ptr() as u64 + from as u64;
            arguments.sizes[index] = len as u32;
        }
        // SAFETY: every piece lies within its vector.
        unsafe { launch("pieces", &arguments, count) };
        assert!(dst == expected, "{count} pieces");
    }
}

#[test]
fn the_strided_kernel_copies_its_part_of_a_view_and_nothing_else() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..400 {
        let unit = random.choice([1, 2, 4, 16]).unwrap();
        let run = random
            .choice([unit, 3 * unit, SEGMENT_BYTES, 2 * SEGMENT_BYTES + unit])
            .unwrap();
        let counts: [usize; DIMENSIONS] = std::array::from_fn(|_| random.usize(1..4));
        let mut room = run;
        let dst_strides = counts.map(|count| {
            let stride = room + unit * random.usize(..3);
            room = stride * count;
            stride as i64
        });
        let src_strides = counts.map(|_| unit as i64 * random.i64(-40..40));
        let middle = 8 * 40 * unit;
        let (src, mut dst) = (support::random(2 * middle + run), support::random(room));
        let total = run * counts.iter().product::<usize>();
        let start = random.choice([0, random.clone().usize(..total)]).unwrap();
        let end = random
            .choice([total, random.clone().usize(start + 1..=total)])
            .unwrap();

        let mut expected = dst.clone();
        for position in start..end {
            let (mut from, mut to, mut rest) = (
                (middle + position % run) as i64,
                (position % run) as i64,
                position / run,
            );
            for (dimension, count) in counts.into_iter().enumerate() {
                from += (rest % count) as i64 * src_strides[dimension];
                to += (rest % count) as i64 * dst_strides[dimension];
                rest /= count;
            }
            expected[to as usize] = src[from as usize];
        }
        let arguments = StridedArguments {
            dst: dst.as_mut_ptr() as u64,
            src: src.as_ptr() as u64 + middle as u64,
            start: start as u64,
            end: end as u64,
            run_bytes: run as u64,
            counts: counts.map(|count| count as u64),
            dst_strides,
            src_strides,
            threads_a_segment: 1 << random.u32(..=5),
        };
        // SAFETY: every run lies within its vector.
        unsafe { launch("strided", &arguments, random.usize(1..5)) };
        assert!(
            dst == expected,
            "bytes {start}..{end} of {counts:?} runs of {run}"
        );
    }
}

fn check_the_reduce_kernel<T: Element>() {
    let mut random = fastrand::Rng::with_seed(6);
    for round in 0..100 {
        let (count, len, reduction) = (
            random.usize(1..=MOST_INPUTS),
            random.usize(1..16_000 / size_of::<T>()),
            round % REDUCTIONS.len(),
        );
        // Half are aligned for wide accesses, as the allocator's vectors are.
        let start = if random.bool() { 0 } else { random.usize(..9) };
        let mut buffers: Vec<Vec<T>> = (0..=count)
            .map(|_| random_elements(&mut random, start + len + 9))
            .collect();
        let inputs: Vec<Vec<T>> = buffers[..count]
            .iter()
            .map(|buffer| buffer[start..][..len].to_vec())
            .collect();
        let output = if random.bool() {
            count
        } else {
            random.usize(..count)
        };
        let mut expected = buffers[output].clone();
        expected[start..][..len].copy_from_slice(&reduced(&inputs, REDUCTIONS[reduction]));

        let addresses: Vec<u64> = buffers
            .iter_mut()
            .map(|buffer| buffer[start..].as_mut_ptr() as u64)
            .collect();
        let (mut tallies, position) = ([0_u64; MOST_INPUTS + 1], random.u64(..1 << 40));
        let row = tallies.as_mut_ptr() as u64;
        let summed = |index: usize| Summed {
            row,
            peers: 1 << index,
            position: position + index as u64,
        };
        let arguments = ReduceArguments {
            summed_inputs: std::array::from_fn(|input| {
                if input < count {
                    summed(input)
                } else {
                    Summed::default()
                }
            }),
            summed_result: summed(MOST_INPUTS),
            dst: addresses[output],
            bytes: (len * size_of::<T>()) as u64,
            number: T::NUMBER,
            reduction: reduction as u32,
            count: count as u64,
            srcs: std::array::from_fn(|input| if input < count { addresses[input] } else { 1 }),
        };
        // SAFETY: each input, and the output, lies within its vector.
        unsafe { launch("launch_reduce", &arguments, random.usize(1..4)) };
        assert!(
            have_the_same_bits(&buffers[output], &expected),
            "{count} inputs of {len} {}, {:?}",
            std::any::type_name::<T>(),
            REDUCTIONS[reduction]
        );
        let result = &buffers[output][start..][..len];
        for (index, elements) in inputs
            .iter()
            .map(Vec::as_slice)
            .enumerate()
            .chain([(MOST_INPUTS, result)])
        {
            assert_eq!(
                tallies[index],
                checksum::checksum(bytemuck::cast_slice(elements), position + index as u64)
            );
        }
    }
}

#[test]
fn the_reduce_kernel_gives_the_defined_bits_and_their_checksums_and_writes_nothing_else() {
    for_each_element!(check_the_reduce_kernel());
}

const RANK_PTX: &str = include_str!("../kernels/rank.ptx");

/// The source gives the CPU's bits only if each operation on floats is compiled to one that IEEE 754 defines.
#[test]
fn the_ptx_neither_approximates_nor_fuses_nor_flushes() {
    for (kernel, ptx) in [
        ("reduce", include_str!("../kernels/reduce.ptx")),
        ("rank", RANK_PTX),
        ("convert", include_str!("../kernels/convert.ptx")),
    ] {
        assert!(kernel == "convert" || ptx.contains("div.rn.f32") && ptx.contains("div.rn.f64"));
        for inexact in [
            ".approx", ".full", ".ftz", "rcp.", "fma.", "mad.rn", "mad.f",
        ] {
            assert!(!ptx.contains(inexact), "{kernel} has {inexact}");
        }
    }
}

/// Each thread would otherwise begin by copying the argument's 4 KB.
#[test]
fn the_rank_and_checksum_kernels_have_no_local_memory() {
    for ptx in [RANK_PTX, include_str!("../kernels/checksum.ptx")] {
        assert!(!ptx.contains("__local_depot") && !ptx.contains(".local"));
    }
}
