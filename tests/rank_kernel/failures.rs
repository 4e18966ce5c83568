//! Whatever goes wrong, every kernel ends, and no rank has a wrong result without a failure.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::all_reduce::Algorithm::*;
use crate::all_reduce::{ALGORITHMS, Algorithm, AllReduce, Call};
use crate::bus::{Damage, Fault};
use crate::machine::{DEADLINE, Machine};
use crate::memory::Buffer;
use crate::program::Program;
use crate::rank_program::{Cause, Failure, watch_page};
use crate::support::random;

fn sum(machine: &Machine, call: Call) -> AllReduce {
    AllReduce::new::<u32>(machine, call, &mut Rng::with_seed(call.tag.into()))
}

fn failure(cause: Cause, peer: usize, finder: usize) -> Option<Failure> {
    Some(Failure {
        cause,
        peer,
        finder,
    })
}

fn is_all_ones(buffer: &Buffer) -> bool {
    buffer.read().iter().all(|&byte| byte == 0xff)
}

/// Rank 0 of a chain never launches, and its host does `end_the_wait`. Only rank 1 reads from rank 0.
fn check_a_dead_peer(cause: Cause, end_the_wait: impl Fn(&Machine) + Sync) {
    for staged_rank in [None, Some(1), Some(2)] {
        let machine = Machine::new(4, 1);
        let call = Call {
            bytes: 1000,
            is_aligned: false,
            ..Call::plain(Chain)
        };
        let all_reduce = sum(&machine, call);
        machine.on_each_rank(|rank| {
            let program = all_reduce.program(&machine, rank);
            if rank == 0 {
                machine.wait_until_awaited(1, 0);
                assert_eq!(machine.failure(1), None);
                return end_the_wait(&machine);
            }
            if staged_rank == Some(rank) {
                machine.launch_staged(&program, 0..call.blocks);
            } else {
                machine.launch(&program);
            }
            assert_eq!(machine.failure(rank), failure(cause, 0, 1), "rank {rank}");
            assert!(is_all_ones(all_reduce.output(rank)), "rank {rank}");
        });
    }
}

#[test]
fn an_abort_ends_the_wait_and_travels_to_the_ranks_that_depend_on_it() {
    check_a_dead_peer(Cause::Aborted, |machine| machine.abort(1, 0));
}

#[test]
fn the_deadline_ends_the_wait_and_travels_to_the_ranks_that_depend_on_it() {
    check_a_dead_peer(Cause::Late, |machine| machine.skip_time(1, DEADLINE));
}

/// Rank 1 receives from rank 0, which sends only after a long wait and `meanwhile`.
fn check_that_a_wait_survives(deadline_nanoseconds: u64, meanwhile: impl Fn(&Machine) + Sync) {
    let machine = Machine::new(3, 2);
    let (sent, received) = (Buffer::new(&random(99), 0), Buffer::new(&[0; 99], 0));
    machine.on_each_rank(|rank| {
        let mut program = Program::new(&machine, rank);
        program.argument.deadline_nanoseconds = deadline_nanoseconds;
        match rank {
            0 => {
                machine.wait_until_awaited(1, 0);
                meanwhile(&machine);
                std::thread::sleep(Duration::from_millis(20));
                program.send(&sent, 1, 1);
            }
            1 => program.receive(&received, 0, 1),
            _ => return,
        }
        machine.launch(&program);
    });
    assert_eq!(machine.failure(1), None);
    assert!(received.read() == sent.read());
}

#[test]
fn a_wait_survives_another_peers_abort() {
    check_that_a_wait_survives(DEADLINE.as_nanos() as u64, |machine| machine.abort(1, 2));
}

#[test]
fn the_longest_deadline_never_passes() {
    check_that_a_wait_survives(u64::MAX, |machine| machine.skip_time(1, 1000 * DEADLINE));
}

#[test]
fn a_peer_may_leave_once_it_has_done_its_part() {
    let machine = Machine::new(2, 3);
    let (sent, received) = (Buffer::new(&random(500), 0), Buffer::new(&[0; 500], 0));
    let [mut sender, mut receiver] = [0, 1].map(|rank| Program::new(&machine, rank));
    sender.send(&sent, 1, 1);
    receiver.receive(&received, 0, 1);
    machine.launch(&sender);
    machine.abort(1, 0);
    machine.launch(&receiver);
    assert_eq!(machine.failure(1), None);
    assert!(received.read() == sent.read());
}

#[test]
fn later_launches_fail_at_once_and_keep_the_first_failure() {
    let machine = Machine::new(2, 4);
    let (sent, received) = (Buffer::new(&random(100), 0), Buffer::new(&[0; 100], 0));
    let [mut receiver, mut sender] = [0, 1].map(|rank| Program::new(&machine, rank));
    receiver.receive(&received, 1, 1);
    sender.send(&sent, 0, 1);
    machine.abort(0, 1);
    machine.launch(&receiver);
    assert_eq!(machine.failure(0), failure(Cause::Aborted, 1, 0));

    // The message comes after all, so later launches find a flag: with their own tag, or with another.
    machine.launch(&sender);
    received.write(&[0; 100]);
    machine.launch(&receiver);
    assert!(is_all_ones(&received));
    let other = Buffer::new(&[0; 50], 0);
    let mut later = Program::new(&machine, 0);
    later.receive(&other, 1, 1);
    machine.launch(&later);
    assert!(is_all_ones(&other));
    assert_eq!(machine.failure(0), failure(Cause::Aborted, 1, 0));

    // Nor does the rank send anything more, staged or not.
    let [mut sender, mut receiver] = [0, 1].map(|rank| Program::new(&machine, rank));
    sender.send(&sent, 1, 1);
    receiver.receive(&received, 0, 1);
    machine.launch(&sender);
    machine.launch_staged(&sender, 0..1);
    machine.abort(1, 0);
    machine.launch(&receiver);
    assert_eq!(machine.failure(1), failure(Cause::Aborted, 1, 0));
}

#[test]
fn a_staged_launch_posts_nothing_after_a_failure() {
    // An empty message has a sum of zero, so a flag posted by mistake would pass for a good one.
    let (machine, empty) = (Machine::new(3, 5), Buffer::new(&[], 0));
    let [mut failing, mut sender, mut receiver] = [0, 0, 1].map(|at| Program::new(&machine, at));
    failing.receive(&empty, 2, 1);
    sender.send(&empty, 1, 1);
    receiver.receive(&empty, 0, 1);
    machine.abort(0, 2);
    machine.launch(&failing);
    machine.launch_staged(&sender, 0..1);
    machine.launch(&receiver);
    assert_eq!(machine.failure(1), failure(Cause::Aborted, 2, 0));
}

#[test]
fn ranks_that_disagree_all_fail() {
    let usual = Call::plain(OneStep);
    for (bytes, blocks) in [(usual.bytes, usual.blocks), (40, 1), (5000, 3)] {
        let machine = Machine::new(3, 6);
        let odd = Call {
            tag: 8,
            bytes,
            blocks,
            ..usual
        };
        let calls = [usual, usual, odd].map(|call| sum(&machine, call));
        machine.on_each_rank(|rank| {
            machine.launch(&calls[rank].program(&machine, rank));
            let failure = machine.failure(rank).unwrap();
            assert_eq!(failure.cause, Cause::Mismatched);
            assert!(failure.peer == 2 || failure.finder == 2, "{failure:?}");
            assert!(is_all_ones(calls[rank].output(rank)));
        });
    }
}

/// Rank 1 damages one round's chunks. Says whether any rank has failed.
fn is_noticed(algorithm: Algorithm, damage: Damage, seed: u64) -> bool {
    let random = &mut Rng::with_seed(seed);
    let mut machine = Machine::new(3, seed);
    let (stripe, round) = (random.usize(..2), random.usize(1..4));
    machine.fault = Some(Fault {
        rank: 1,
        stripe,
        round,
        damage,
    });
    let call = Call {
        is_in_place: random.bool(),
        tag: random.u32(..),
        ..Call::plain(algorithm)
    };
    let all_reduce = sum(&machine, call);
    machine.on_each_rank(|rank| {
        let program = all_reduce.program(&machine, rank);
        if rank == 2 && seed % 2 == 1 {
            machine.launch_staged(&program, 0..call.blocks);
        } else {
            machine.launch(&program);
        }
        let context = format!("rank {rank}, {:?}, {call:?}", machine.fault);
        let output = all_reduce.output(rank).read();
        let Some(failure) = machine.failure(rank) else {
            return assert!(output == all_reduce.expected, "{context}");
        };
        assert_eq!(
            (failure.cause, failure.peer),
            (Cause::Corrupted, 1),
            "{context}"
        );
        // A block that had finished keeps its share of the result.
        let mut pairs = output.iter().zip(&all_reduce.expected);
        assert!(
            pairs.all(|(&got, &right)| got == right || got == 0xff),
            "{context}"
        );
    });
    (0..3).any(|rank| machine.failure(rank).is_some())
}

const DAMAGES: [Damage; 6] = [
    Damage::Dropped,
    Damage::Cut,
    Damage::Swapped,
    Damage::Repeated,
    Damage::Stale,
    Damage::WrongBit,
];

fn check_damage(algorithms: &[Algorithm], seed: u64) {
    for (index, &algorithm) in algorithms.iter().enumerate() {
        for damage in DAMAGES {
            let seed = seed + index as u64;
            assert!(
                is_noticed(algorithm, damage, seed),
                "{algorithm:?}, {damage:?}, {seed}"
            );
        }
    }
}

#[test]
fn a_damaged_chunk_is_noticed_and_not_passed_on() {
    check_damage(&[OneStepShared, TwoSteps, Chain], 0);
}

#[test]
#[ignore = "it is slow"]
fn damage_is_noticed_in_every_algorithm() {
    (10..16).for_each(|seed| check_damage(&ALGORITHMS, seed));
}

#[test]
fn a_flag_that_overtakes_its_bytes_never_gives_a_wrong_result() {
    // Bytes that are only a little late may still come before they are read.
    for barriers in [3, 5, 10, 30] {
        is_noticed(TwoSteps, Damage::Overtaken(barriers), barriers as u64);
    }
    assert!(is_noticed(OneStep, Damage::Overtaken(usize::MAX), 0));
}

#[test]
fn damage_to_a_calls_only_chunk_fails_the_ranks_beyond_its_finder() {
    let mut machine = Machine::new(4, 7);
    machine.fault = Some(Fault {
        rank: 0,
        stripe: 0,
        round: 0,
        damage: Damage::WrongBit,
    });
    let all_reduce = sum(
        &machine,
        Call {
            bytes: 100,
            blocks: 1,
            ..Call::plain(Chain)
        },
    );
    all_reduce.run(&machine);
    for rank in 0..4 {
        assert_eq!(machine.failure(rank), failure(Cause::Corrupted, 0, 1));
        assert!(is_all_ones(all_reduce.output(rank)));
    }
}

#[test]
fn a_slot_that_a_failed_peers_engines_overwrite_is_not_called_corrupted() {
    let machine = Machine::new(2, 8);
    let (sent, received) = (Buffer::new(&random(700), 0), Buffer::new(&[0; 700], 0));
    let [mut sender, mut receiver] = [0, 1].map(|rank| Program::new(&machine, rank));
    sender.send(&sent, 1, 1);
    receiver.receive(&received, 0, 1);
    // The sender fills both slots, and gives up waiting for the first to be free.
    machine.abort(0, 1);
    machine.launch_staged(&sender, 0..1);
    let first_slot = machine.channel_address(0, Some(1));
    machine.channels.store(first_slot, 8, 0);
    machine.launch(&receiver);
    assert_eq!(machine.failure(1), failure(Cause::Aborted, 1, 0));
}

#[test]
fn one_blocks_failure_ends_another_blocks_wait() {
    let machine = Machine::new(3, 9);
    let buffers = [10, 20, 600].map(|bytes| Buffer::new(&random(bytes), 0));
    let [mut receiver, mut sender] = [0, 1].map(|rank| Program::new(&machine, rank));
    // Only the first block has the message of the wrong length. The second waits for rank 2 alone.
    sender.send(&buffers[0], 0, 1);
    receiver.receive(&buffers[1], 1, 1);
    receiver.receive(&buffers[2], 2, 2);
    let started = Instant::now();
    machine.on_each_rank(|rank| match rank {
        0 => machine.launch(&receiver),
        1 => {
            machine.wait_until_awaited(0, 2);
            machine.launch(&sender);
        }
        _ => {}
    });
    assert!(started.elapsed() < DEADLINE);
    assert_eq!(machine.failure(0), failure(Cause::Mismatched, 1, 0));
    assert!(is_all_ones(&buffers[1]) && is_all_ones(&buffers[2]));
}

/// Rank 1 has a list of two pages, which `fill` is given with the address of a word. Says whether the ranks have given up.
fn gives_up(seed: u64, fill: impl Fn(&dyn Fn(u64, u64), [u64; 2], u64)) -> bool {
    let machine = Machine::with_blocks_of([8, 40][seed as usize % 2], 256, 3, seed);
    let [first, second, word] =
        [0, 1, 2].map(|page| machine.watched.address + page * watch_page::BYTES as u64);
    let store = |address, value| machine.watched.store(address, 8, value);
    store(watch_page::slot(first, watch_page::NEXT_PAGE), second);
    fill(&store, [first, second], word);
    let all_reduce = sum(&machine, Call::plain(OneStep));
    machine.on_each_rank(|rank| {
        let mut program = all_reduce.program(&machine, rank);
        program.argument.watch_list = if rank == 1 { first } else { 0 };
        program.argument.is_first_look = 1;
        machine.launch(&program);
    });
    let has_failed = machine.failure(1).is_some();
    for rank in 0..3 {
        assert_eq!(machine.give_ups(rank) > 0, has_failed);
        assert_eq!(
            machine.failure(rank),
            failure(Cause::BadInput, 1, 1).filter(|_| has_failed)
        );
        let output = all_reduce.output(rank);
        assert!(if has_failed {
            is_all_ones(output)
        } else {
            output.read() == all_reduce.expected
        });
    }
    has_failed
}

#[test]
fn a_rank_sends_nothing_if_a_word_on_its_watch_list_is_within_its_bounds() {
    const FAR: u64 = 1 << 40;
    assert!(gives_up(0, |store, pages, _| store(
        watch_page::slot(pages[0], watch_page::IS_BAD),
        1
    )));
    let cases = [
        (0, 0, false),
        (FAR, FAR - 1, false),
        (FAR, FAR, true),
        (FAR, FAR + 2, true),
        (FAR, FAR + 3, false),
    ];
    let slots = [watch_page::WATCHED.start, 17, watch_page::WATCHED.end - 1];
    for seed in 0..30 {
        let (least, value, is_bad) = cases[seed % 5];
        let fill = |store: &dyn Fn(u64, u64), pages: [u64; 2], word| {
            let (page, slot) = (pages[seed / 15], slots[seed % 3]);
            let bounds = watch_page::bounds(page, slot);
            [
                (watch_page::slot(page, slot), word),
                (bounds[0], least),
                (bounds[1], least + 2),
                (word, value),
            ]
            .into_iter()
            .for_each(|(address, value)| store(address, value));
        };
        assert_eq!(gives_up(seed as u64, fill), is_bad, "seed {seed}");
    }
}

#[test]
fn a_later_call_reads_the_list_again_only_if_the_first_was_told_to() {
    for looks_again in [0, 1] {
        let (machine, sent) = (Machine::new(2, 10), Buffer::new(&random(9), 0));
        let (page, mut program) = (machine.watched.address, Program::new(&machine, 0));
        let set = |page, slot, value| {
            machine
                .watched
                .store(watch_page::slot(page, slot), 8, value)
        };
        // Only the first page counts.
        let second = page + watch_page::BYTES as u64;
        set(page, watch_page::NEXT_PAGE, second);
        set(second, watch_page::LOOKS_AGAIN, 1 - looks_again);
        set(page, watch_page::LOOKS_AGAIN, looks_again);
        program.send(&sent, 1, 1);
        (program.argument.watch_list, program.argument.is_first_look) = (page, 1);
        machine.launch(&program);
        assert_eq!(machine.failure(0), None);

        let (received, mut receiver) = (Buffer::new(&[0; 9], 0), Program::new(&machine, 1));
        receiver.receive(&received, 0, 1);
        machine.launch(&receiver);
        set(page, watch_page::IS_BAD, 1);
        program.argument.is_first_look = 0;
        machine.launch(&program);
        assert_eq!(
            machine.failure(0),
            failure(Cause::BadInput, 0, 0).filter(|_| looks_again == 1)
        );
    }
}
