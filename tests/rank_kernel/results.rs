//! On a sound machine, every call gives the defined bits.

use std::ops::Range;

use fastrand::Rng;
use gpuferry::half::{bf16, f16};

use crate::all_reduce::Algorithm::*;
use crate::all_reduce::{ALGORITHMS, AllReduce, Call};
use crate::for_each_element;
use crate::machine::{Machine, STRIPES, side_by_side};
use crate::memory::Buffer;
use crate::program::{End, Program};
use crate::rank_program::{MOST_RANKS, MOST_TASKS, RANK_THREADS};
use crate::support::reductions::{Element, REDUCTIONS};
use crate::support::{eventually, random};

fn check<T: Element>(machine: &Machine, call: Call, random: &mut Rng) {
    let all_reduce = AllReduce::new::<T>(machine, call, random);
    all_reduce.run(machine);
    all_reduce.assert_succeeded(machine);
}

/// No rank waits for the others between calls, so a quick one runs ahead. Those in `staged` make staged launches.
fn check_in_a_row(machine: &Machine, calls: &[AllReduce], staged: Range<usize>) {
    machine.on_each_rank(|rank| {
        for (index, all_reduce) in calls.iter().enumerate() {
            let program = all_reduce.program(machine, rank);
            let stripes = 0..program.blocks();
            if !staged.contains(&rank) {
                machine.launch(&program);
            } else if index % 2 == 0 {
                machine.launch_staged(&program, stripes);
            } else {
                side_by_side(stripes, |at| machine.launch_staged(&program, at..at + 1));
            }
        }
    });
    for all_reduce in calls {
        all_reduce.assert_succeeded(machine);
    }
}

/// Calls of every algorithm, which differ in type, length, alignment and their number of blocks.
fn random_calls(machine: &Machine, count: usize, random: &mut Rng) -> Vec<AllReduce> {
    let mut algorithms: Vec<_> = ALGORITHMS.into_iter().cycle().take(count).collect();
    random.shuffle(&mut algorithms);
    let types = [
        AllReduce::new::<f16>,
        AllReduce::new::<f32>,
        AllReduce::new::<f64>,
        AllReduce::new::<i8>,
    ];
    let call = |algorithm| {
        let new = random.choice(types).unwrap();
        new(machine, Call::random(algorithm, random), random)
    };
    algorithms.into_iter().map(call).collect()
}

fn check_each_reduction<T: Element>() {
    let (machine, random) = (Machine::new(3, 1), &mut Rng::with_seed(T::NUMBER.into()));
    for reduction in 0..REDUCTIONS.len() {
        for algorithm in [OneStep, Ring] {
            let call = Call {
                reduction,
                bytes: 250,
                blocks: 1,
                ..Call::plain(algorithm)
            };
            check::<T>(&machine, call, random);
        }
    }
}

#[test]
fn every_type_and_reduction_gives_the_defined_bits_whole_or_through_partial_results() {
    for_each_element!(check_each_reduction());
}

#[test]
fn every_algorithm_works_in_place_and_at_odd_addresses_and_lengths() {
    let (machine, random) = (Machine::new(3, 2), &mut Rng::with_seed(2));
    for algorithm in ALGORITHMS {
        for (bytes, is_in_place) in [(0, false), (2, true), (1502, true), (1502, false)] {
            let call = Call {
                bytes,
                is_in_place,
                is_aligned: false,
                ..Call::plain(algorithm)
            };
            check::<bf16>(&machine, call, random);
        }
    }
}

#[test]
fn different_calls_follow_each_other() {
    for ranks in [2, 3, 6] {
        let machine = Machine::new(ranks, 3);
        let calls = random_calls(&machine, 14, &mut Rng::with_seed(ranks as u64));
        check_in_a_row(&machine, &calls, 0..0);
    }
}

#[test]
fn staged_ranks_work_with_each_other_and_with_one_that_is_not() {
    let machine = Machine::new(3, 4);
    let calls = random_calls(&machine, 14, &mut Rng::with_seed(4));
    check_in_a_row(&machine, &calls, 0..2);
}

#[test]
fn counts_wrap() {
    for before_the_wrap in [0, 1, 4] {
        let machine = Machine::new(2, 5);
        machine.set_counts(u32::MAX - before_the_wrap);
        let random = &mut Rng::with_seed(5);
        let calls = [Chain, TwoStepsShared, OneStep]
            .map(|algorithm| AllReduce::new::<f32>(&machine, Call::plain(algorithm), random));
        check_in_a_row(&machine, &calls, 0..before_the_wrap as usize % 2);
    }
}

#[test]
fn an_unchanged_argument_can_be_replayed() {
    let (machine, random) = (Machine::new(3, 6), &mut Rng::with_seed(6));
    // An odd number of slots passes over each link, so the replays begin at either flag.
    let call = Call {
        bytes: 700,
        ..Call::plain(OneStepShared)
    };
    let all_reduce = AllReduce::new::<f32>(&machine, call, random);
    let programs = [0, 1, 2].map(|rank| all_reduce.program(&machine, rank));
    for _ in 0..5 {
        let expected = all_reduce.fill_inputs::<f32>(random);
        machine.on_each_rank(|rank| machine.launch(&programs[rank]));
        for rank in 0..3 {
            assert_eq!(machine.failure(rank), None);
            assert!(all_reduce.output(rank).read() == expected);
        }
    }
}

/// Chunks are shorter than a warp takes at once, then between that and the block's share, and then longer.
fn check_blocks_of(threads: usize, ranks: usize) {
    let machine = Machine::with_blocks_of(threads, 48 * threads, ranks, 7);
    let random = &mut Rng::with_seed(7);
    for algorithm in [TwoSteps, TwoStepsInTurns, Ring] {
        for chunk_bytes in [48, 16 * 40, 24 * threads] {
            let call = Call {
                bytes: 5 * chunk_bytes + 6,
                blocks: 1,
                chunk_bytes,
                is_in_place: true,
                ..Call::plain(algorithm)
            };
            check::<f16>(&machine, call, random);
        }
    }
}

#[test]
fn warps_share_out_the_operations() {
    check_blocks_of(96, 3);
}

#[test]
#[ignore = "it is slow"]
fn blocks_of_the_librarys_size_work() {
    check_blocks_of(RANK_THREADS as usize, 4);
}

/// The last rank's last stripe reaches the ends of the counters and of the state, whose bounds the bus checks.
#[test]
fn the_most_ranks_stay_within_their_counters() {
    let machine = Machine::new(MOST_RANKS, 8);
    let call = Call {
        blocks: STRIPES,
        chunk_bytes: 64,
        ..Call::plain(TwoStepsShared)
    };
    check::<f32>(&machine, call, &mut Rng::with_seed(8));
}

#[test]
#[ignore = "it is slow"]
fn many_random_calls_give_the_defined_bits() {
    for seed in 0..30 {
        let random = &mut Rng::with_seed(seed);
        let ranks = random.usize(2..=8);
        let machine = Machine::new(ranks, seed);
        machine.set_counts(u32::MAX - random.u32(..40));
        let calls = random_calls(&machine, 14, random);
        check_in_a_row(&machine, &calls, 0..random.usize(..3));
    }
}

#[test]
fn a_late_peer_holds_up_only_its_own_messages() {
    const LATE: usize = 1;
    let machine = Machine::new(4, 9);
    // Between rank 0 and each peer, in each direction: the bytes, and how many blocks carry them.
    let shapes = [(LATE, 3001, 2), (2, 5003, 3), (3, 0, 1)];
    let messages = shapes.map(|(peer, bytes, blocks)| {
        let there_and_back = [3, 0].map(|misalignment| {
            let sent = Buffer::new(&random(bytes), misalignment);
            (sent, Buffer::new(&vec![0; bytes], 5))
        });
        (peer, blocks, there_and_back)
    });
    machine.on_each_rank(|rank| {
        let mut program = Program::new(&machine, rank);
        for (peer, blocks, [there, back]) in &messages {
            if rank == 0 {
                program.send(&there.0, *peer, *blocks);
                program.receive(&back.1, *peer, *blocks);
            } else if rank == *peer {
                program.receive(&there.1, 0, *blocks);
                program.send(&back.0, 0, *blocks);
            }
        }
        if rank == LATE {
            for (sent, received) in &messages[1].2 {
                assert!(eventually(|| received.read() == sent.read()));
            }
            machine.wait_until_awaited(0, LATE);
        }
        machine.launch(&program);
        assert_eq!(machine.failure(rank), None);
    });
    for (sent, received) in messages.iter().flat_map(|message| &message.2) {
        assert!(received.read() == sent.read());
    }
    assert_eq!(machine.awaited(0), None);
}

/// One rank has all of them in one launch. The other launches each alone, and answers only after it has received all.
#[test]
fn messages_of_one_launch_share_a_channel_in_order() {
    let machine = Machine::with_blocks_of(8, 256, 2, 12);
    machine.set_counts(u32::MAX - 5);
    let shapes = [
        (0, 3001, 3),
        (0, 5, 1),
        (0, 1500, 2),
        (0, 900, 3),
        (1, 700, 1),
        (1, 2000, 3),
    ];
    let messages = shapes.map(|(from, bytes, blocks)| {
        let ends = [random(bytes), vec![0; bytes]].map(|bytes| Buffer::new(&bytes, 3));
        (from, blocks, ends)
    });
    let launch = |rank: usize, indices: &[usize]| {
        let mut program = Program::new(&machine, rank);
        for (from, blocks, [sent, received]) in indices.iter().map(|&index| &messages[index]) {
            match *from == rank {
                true => program.send(sent, 1 - rank, *blocks),
                false => program.receive(received, 1 - rank, *blocks),
            }
        }
        machine.launch(&program);
        assert_eq!(machine.failure(rank), None);
    };
    for together in [0, 1] {
        machine.on_each_rank(|rank| match rank == together {
            true => launch(rank, &[4, 0, 1, 5, 2, 3]),
            false => (0..messages.len()).for_each(|index| launch(rank, &[index])),
        });
        for (.., [sent, received]) in &messages {
            assert!(received.read() == sent.read());
        }
    }
}

#[test]
fn a_sender_does_not_overwrite_what_a_late_receiver_has_yet_to_read() {
    // One chunk, and then one more call; or more chunks than the channel has slots.
    for lengths in [[200, 200], [700, 0]] {
        let machine = Machine::new(2, 10);
        let sent = lengths.map(|bytes| Buffer::new(&random(bytes), 0));
        machine.on_each_rank(|rank| {
            if rank == 1 {
                machine.wait_until_awaited(0, 1);
            }
            for sent in &sent {
                let received = Buffer::new(&vec![0; sent.bytes], 0);
                let mut program = Program::new(&machine, rank);
                match rank {
                    0 => program.send(sent, 1, 1),
                    _ => program.receive(&received, 0, 1),
                }
                machine.launch(&program);
                assert_eq!(machine.failure(rank), None);
                assert!(rank == 0 || received.read() == sent.read());
            }
        });
    }
}

#[test]
fn the_most_tasks_exchange_messages_between_all_ranks() {
    let machine = Machine::new(MOST_RANKS, 11);
    let message = |index: usize| {
        let bytes = index * 37 % 900;
        (
            Buffer::new(&random(bytes), index % 3),
            Buffer::new(&vec![0; bytes], 0),
        )
    };
    let messages: Vec<_> = (0..MOST_RANKS * MOST_RANKS).map(message).collect();
    let between = |from: usize, to: usize| &messages[from * MOST_RANKS + to];
    machine.on_each_rank(|rank| {
        let mut program = Program::new(&machine, rank);
        for peer in 0..MOST_RANKS {
            let (sent, received) = (&between(rank, peer).0, &between(peer, rank).1);
            if peer != rank {
                program.send(sent, peer, 1 + peer % 2);
                program.receive(received, peer, 1 + rank % 2);
                continue;
            }
            // The rank's message to itself goes in two tasks that have no links.
            let half = sent.bytes / 2;
            for (start, bytes) in [(0, half), (half, sent.bytes - half)] {
                let (from, to) = (End::Buffer(sent, start), End::Buffer(received, start));
                program.task(0, 1, 64, bytes);
                program.operation(0, bytes, &[from], &[to]);
            }
        }
        assert_eq!(usize::from(program.argument.task_count), MOST_TASKS);
        machine.launch(&program);
        assert_eq!(machine.failure(rank), None);
    });
    for (sent, received) in &messages {
        assert!(received.read() == sent.read());
    }
}
