//! Every collective, type and reduction, with one thread driving all of the ranks.

use fastrand::Rng;
use gpuferry::Reduction;
use gpuferry::bytemuck::{self, Pod};
use gpuferry::half::{bf16, f16};

use crate::reductions::*;
use crate::support::*;

/// In the order of NCCL's numbers.
const OPERATORS: [Reduction; 5] = [
    Reduction::Sum,
    Reduction::Product,
    Reduction::Max,
    Reduction::Min,
    Reduction::Average,
];

fn buffers_of<T: Pod>(ranks: &[Rank], contents: &[Vec<T>]) -> Vec<Buffer> {
    let buffer = |rank: &Rank| rank.buffer(&contents[rank.number]);
    ranks.iter().map(buffer).collect()
}

/// Checks an all-reduce, a reduce and a reduce-scatter. The even ranks make them in place.
fn check_reducing<T: Pod>(
    ranks: &[Rank],
    (data_type, operators): (i32, &[i32]),
    inputs: &[Vec<T>],
    wanted: &[T],
) {
    let (len, root) = (wanted.len(), ranks.len() - 1);
    let part = len / ranks.len();
    for kind in ["all-reduce", "reduce", "reduce-scatter"] {
        let [read, apart] = [(); 2].map(|()| buffers_of(ranks, inputs));
        let written = |number: usize| &[&read, &apart][number % 2][number];
        together(ranks, |rank| {
            let (number, comm, stream) = (rank.number, rank.comm, rank.raw_stream());
            let (input, output) = (read[number].start, written(number).start);
            let (own_part, op) = ((number * part * size_of::<T>()) as u64, operators[number]);
            match kind {
                "all-reduce" => ncclAllReduce(input, output, len, data_type, op, comm, stream),
                "reduce" => {
                    let output = if number == root { output } else { 0 };
                    ncclReduce(input, output, len, data_type, op, root as i32, comm, stream)
                }
                _ => ncclReduceScatter(input, output + own_part, part, data_type, op, comm, stream),
            }
        });
        for (number, input) in inputs.iter().enumerate() {
            let changed = match kind {
                "reduce" if number != root => 0..0,
                "reduce-scatter" => number * part..(number + 1) * part,
                _ => 0..len,
            };
            let mut expected = input.clone();
            expected[changed.clone()].copy_from_slice(&wanted[changed]);
            let holds = |buffer: &Buffer, all: &[T]| {
                buffer.read::<u8>() == bytemuck::cast_slice::<T, u8>(all)
            };
            assert!(
                holds(written(number), &expected)
                    && (number % 2 == 0 || holds(&read[number], input)),
                "{kind} of type {data_type} by {operators:?}, in rank {number}"
            );
        }
    }
}

/// Gives `check` each rank's operator. Rank 0 has its factor on the GPU.
fn with_factors<T: Pod>(ranks: &[Rank], data_type: i32, factors: &[T], check: impl FnOnce(&[i32])) {
    let on_gpu = ranks[0].buffer(&factors[..1]);
    let create = |rank: &Rank| {
        let mut operator = 0;
        let (address, residence) = match rank.number {
            0 => (on_gpu.start, 0),
            number => (&raw const factors[number] as u64, 1),
        };
        ok(ncclRedOpCreatePreMulSum(
            &mut operator,
            address,
            data_type,
            residence,
            rank.comm,
        ));
        operator
    };
    let operators = Vec::from_iter(ranks.iter().map(create));
    check(&operators);
    together(ranks, |rank| {
        ncclRedOpDestroy(operators[rank.number], rank.comm)
    });
}

fn random_inputs<T: Element>(ranks: &[Rank], part: usize) -> Vec<Vec<T>> {
    let random = &mut Rng::with_seed(part as u64);
    (ranks
        .iter()
        .map(|_| random_elements(random, part * ranks.len())))
    .collect()
}

fn check_premultiplied<T: Element>(ranks: &[Rank], data_type: i32, part: usize) {
    let inputs = random_inputs::<T>(ranks, part);
    // From the fifth on, these are near one.
    let factors = &random_elements::<T>(&mut Rng::with_seed(1), 8)[4..];
    let scale = |(input, &factor): (&Vec<T>, &T)| {
        reduced(
            &[input.clone(), vec![factor; input.len()]],
            Reduction::Product,
        )
    };
    let wanted = reduced(
        &Vec::from_iter(inputs.iter().zip(factors).map(scale)),
        Reduction::Sum,
    );
    with_factors(ranks, data_type, factors, |operators| {
        check_reducing(ranks, (data_type, operators), &inputs, &wanted)
    });
}

fn check_a_type<T: Element>(ranks: &[Rank], data_type: i32) {
    let inputs = random_inputs::<T>(ranks, 67);
    for (operator, reduction) in (0..).zip(OPERATORS) {
        let wanted = reduced(&inputs, reduction);
        check_reducing(ranks, (data_type, &[operator; 4]), &inputs, &wanted);
    }
    check_premultiplied::<T>(ranks, data_type, 67);
}

/// Each format has its NCCL number, and the bits of 0, 1, 2, 3, 4, 6 and its largest number.
fn check_float8(ranks: &[Rank]) {
    for (data_type, [zero, one, two, three, four, six, largest]) in [
        (10, [0_u8, 0x38, 0x40, 0x44, 0x48, 0x4c, 0x7e]),
        (11, [0, 0x3c, 0x40, 0x42, 0x44, 0x46, 0x7b]),
    ] {
        let mut inputs = vec![vec![zero; 4 * ranks.len()]; ranks.len()];
        inputs[0] = [one, two, largest, three | 0x80].repeat(ranks.len());
        inputs[1] = [two, zero, largest, four].repeat(ranks.len());
        let sums = [three, two, largest, one].repeat(ranks.len());
        check_reducing(ranks, (data_type, &[SUM; 4]), &inputs, &sums);
        let weighted = [four, four, largest, two | 0x80].repeat(ranks.len());
        with_factors(ranks, data_type, &[two, one, six, six], |operators| {
            check_reducing(ranks, (data_type, operators), &inputs, &weighted)
        });
    }
}

/// Checks the collectives that only move bytes, each with a buffer for every part. The even ranks make them in place if they can.
fn check_moving(ranks: &[Rank], part: usize) {
    let (size, root) = (ranks.len(), ranks.len() / 2);
    let inputs = Vec::from_iter(ranks.iter().map(|_| random(part * size)));
    let part_of = |owner: usize, index: usize| &inputs[owner][index * part..][..part];
    for kind in ["all-gather", "gather", "scatter", "broadcast", "all-to-all"] {
        let [read, apart] = [(); 2].map(|()| buffers_of(ranks, &inputs));
        let is_apart = |number: usize| number % 2 == 1 || kind == "all-to-all";
        let written = |number: usize| &[&read, &apart][usize::from(is_apart(number))][number];
        together(ranks, |rank| {
            let (number, comm, stream) = (rank.number, rank.comm, rank.raw_stream());
            let (input, output) = (read[number].start, written(number).start);
            let (own, at_root) = ((number * part) as u64, |start| {
                start * u64::from(number == root)
            });
            let root = root as i32;
            match kind {
                "all-gather" => ncclAllGather(input + own, output, part, U8, comm, stream),
                "gather" => ncclGather(input + own, at_root(output), part, U8, root, comm, stream),
                "scatter" => {
                    ncclScatter(at_root(input), output + own, part, U8, root, comm, stream)
                }
                "broadcast" => {
                    ncclBroadcast(at_root(input), output, part * size, U8, root, comm, stream)
                }
                _ => ncclAlltoAll(input, output, part, U8, comm, stream),
            }
        });
        for number in 0..size {
            let expected = (0..size).flat_map(|index| match kind {
                "all-gather" => part_of(index, index),
                "gather" if number == root => part_of(index, index),
                "scatter" if index == number => part_of(root, index),
                "broadcast" => part_of(root, index),
                "all-to-all" => part_of(index, number),
                _ => part_of(number, index),
            });
            let found = written(number).read::<u8>();
            assert!(
                found.iter().eq(expected),
                "{kind} of {part} bytes, in rank {number}"
            );
        }
    }
}

fn check_every_collective(gpus: &[i32]) {
    let ranks = ranks_on(gpus);
    together(&ranks, |rank| {
        ncclAllReduce(0, 0, 0, F32, SUM, rank.comm, 0)
    });
    for part in [0, 1, 40_001] {
        check_moving(&ranks, part);
    }
    check_premultiplied::<f32>(&ranks, F32, 1001);
    if gpus.len() > 1 {
        check_a_type::<bf16>(&ranks, 9);
        check_float8(&ranks);
    }
    destroy(ranks);
}

#[test]
fn every_collective_works_without_peer_access() {
    let log = run_on(GEFORCE, || check_every_collective(&[5, 0, 1]));
    log.inspect(|log| {
        assert_eq!(
            log.matches("gpuferry serves a communicator of size 3")
                .count(),
            1
        )
    });
}

#[test]
fn every_collective_works_with_one_rank_and_with_two_on_one_gpu() {
    let log = run_on("1xh100", || {
        check_every_collective(&[0]);
        check_every_collective(&[0, 0]);
    });
    log.inspect(|log| {
        assert_eq!(
            log.matches("Its calls block, because two members share")
                .count(),
            1
        )
    });
}

#[test]
#[ignore = "slow"]
fn kernels_go_round_a_peer_link_that_is_broken_one_way() {
    let standin = StandIn::new(NVLINK).fault("drop:direct:0-1");
    let log = run_with(standin, &[], || check_every_collective(&[0, 1]));
    log.inspect(|log| {
        assert!(
            log.contains("the peer link from rank 0 is not used") && !log.contains("block"),
            "{log}"
        )
    });
}

#[test]
#[ignore = "slow"]
fn every_type_and_reduction_gives_the_defined_bits() {
    run_on("4xa100-mesh", || {
        let ranks = ranks_on(&[3, 1, 2]);
        let checks = [
            check_a_type::<i8>,
            check_a_type::<u8>,
            check_a_type::<i32>,
            check_a_type::<u32>,
            check_a_type::<i64>,
            check_a_type::<u64>,
            check_a_type::<f16>,
            check_a_type::<f32>,
            check_a_type::<f64>,
            check_a_type::<bf16>,
        ];
        (0..)
            .zip(checks)
            .for_each(|(data_type, check)| check(&ranks, data_type));
        destroy(ranks);
    });
}

/// The input has more than one piece of a conversion, and is long enough for copy engines.
#[test]
#[ignore = "slow"]
fn one_thread_drives_large_calls() {
    run_on(GEFORCE, || {
        let ranks = ranks_on(&[0, 7]);
        check_premultiplied::<u64>(&ranks, 5, (9 << 17) + 1);
        destroy(ranks);
    });
}
