//! A group's started message keeps its place among the launches of a graph that uses its memory, or else is an error.

use std::time::Duration;

use gpuferry::sim::{Fault, Schedule, Simulator, Target};
use gpuferry::{Batch, BlockMap, DeviceBuffer, Error, Ferry, Group, Result, Stream, Transfer};

use crate::ranks::*;
use crate::support::*;

const LEN: usize = 6 * KIB;
const BLOCK: usize = KIB;
const LARGE: usize = 40 * MIB;
const LONG: Duration = Duration::from_millis(300);

/// Rank 0, which has the graphs. Rank 1 makes its call only once it is [let](Subject::let_the_peer_come).
struct Subject<'a> {
    ferry: &'a Ferry,
    sim: &'a Simulator,
    stream: Stream,
    on_stream: Ferry,
    group: Group,
}

fn old() -> Vec<u8> {
    message(0, LEN)
}

fn sent(len: usize) -> Vec<u8> {
    message(1, len)
}

/// Plays over each transport, and with GPUs that keep time as well as with those that put everything off.
fn play(subject: impl Fn(&mut Subject) + Sync, peer: impl Fn(&Ferry, &mut Group) + Sync) {
    let timed =
        |member: &mut Member| member.options = member.options.clone().schedule(Schedule::Timed);
    for members in [
        on(GEFORCE, &[0, 1]),
        changed(on(NVLINK, &[0, 1]), timed),
        apart(on(NVLINK, &[0, 1])),
    ] {
        play_with(&members, &subject, &peer);
    }
}

fn play_with(
    members: &[Member],
    subject: impl Fn(&mut Subject) + Sync,
    peer: impl Fn(&Ferry, &mut Group) + Sync,
) {
    let machines = try_with(members, |ferry, sim, group| {
        let mut group = group.unwrap();
        if group.rank() == 1 {
            group.barrier().unwrap();
            return peer(ferry, &mut group);
        }
        let stream = ferry.stream(0).unwrap();
        subject(&mut Subject {
            on_stream: ferry.with_stream(&stream).unwrap(),
            ferry,
            sim,
            stream,
            group,
        });
    });
    machines.iter().for_each(assert_holds_nothing);
}

/// Each has room for one [`LARGE`] buffer.
fn short_of_memory() -> Vec<Member> {
    changed(on(GEFORCE, &[0, 1]), |member| {
        member.builder = small().memory_limit(member.gpu, 64 * MIB)
    })
}

fn sends(len: usize) -> impl Fn(&Ferry, &mut Group) + Sync {
    move |ferry, group| {
        _ = group
            .send(0, &ferry.alloc_from(1, &sent(len)).unwrap())
            .unwrap()
    }
}

fn expects(bytes: Vec<u8>) -> impl Fn(&Ferry, &mut Group) + Sync {
    move |ferry, group| assert!(ferry.to_vec(&group.recv_new::<u8>(0).unwrap()).unwrap() == bytes)
}

#[track_caller]
fn assert_too_early<T>(outcome: Result<T>) {
    let error = outcome.map(drop).unwrap_err().to_string();
    assert!(
        error.contains("was launched before the message had arrived"),
        "{error}"
    );
}

fn blocks(pairs: &[(usize, usize)]) -> BlockMap {
    BlockMap::new(BLOCK, pairs.iter().copied()).unwrap()
}

impl Subject<'_> {
    fn buffer(&self, bytes: &[u8]) -> DeviceBuffer<u8> {
        self.ferry.alloc_from(0, bytes).unwrap()
    }

    fn graph_of(&self, calls: impl FnOnce(&Ferry)) -> CallersGraph {
        CallersGraph::capture(self.sim, &self.stream, || calls(&self.on_stream))
    }

    fn copying(&self, src: &DeviceBuffer<u8>, dst: &mut DeviceBuffer<u8>) -> CallersGraph {
        self.ferry.prepare_for(src, dst, None).unwrap();
        self.graph_of(|ferry| _ = ferry.copy(src, dst).unwrap())
    }

    /// An input that has [`old`] bytes, an output, and a graph that copies the one to the other.
    fn step(&self) -> (DeviceBuffer<u8>, DeviceBuffer<u8>, CallersGraph) {
        let (input, mut output) = (self.buffer(&old()), self.buffer(&[0; LEN]));
        let graph = self.copying(&input, &mut output);
        (input, output, graph)
    }

    /// The launch is still running when this returns, and for a long time after.
    fn launch_slowly(&self, graph: &CallersGraph) {
        self.sim.inject(Fault::delay(Target::Graph, LONG).times(1));
        graph.launch();
    }

    fn let_the_peer_come(&mut self) {
        self.group.barrier().unwrap();
    }

    /// The message is one block, which goes to this one.
    fn start_recv_block(
        &mut self,
        pool: DeviceBuffer<u8>,
        block: usize,
    ) -> impl FnOnce() -> Result<DeviceBuffer<u8>> + use<> {
        let mut batch = Batch::new();
        let (section, pool) = (
            batch.add_to_message(BLOCK).unwrap(),
            batch.destination(pool),
        );
        batch
            .copy_blocks(section, pool, &blocks(&[(0, block)]))
            .unwrap();
        let transfer: Transfer<Batch> = self.group.start_recv_batch(1, batch);
        move || transfer.wait()?.take(pool)
    }
}

#[test]
fn a_launch_before_a_receive_has_the_old_bytes_and_one_after_it_the_new() {
    let subject = |rank: &mut Subject| {
        let (input, output, graph) = rank.step();
        let (mut early, began) = (rank.buffer(&[0; LEN]), rank.sim.now());
        rank.launch_slowly(&graph);
        let transfer = rank.group.start_recv(1, input);
        rank.ferry.copy(&output, &mut early).unwrap();
        assert!(
            rank.sim.now() - began < LONG / 10,
            "a call has waited for the launch"
        );
        rank.let_the_peer_come();
        let _input = transfer.wait().unwrap();
        graph.launch();
        assert!(rank.ferry.to_vec(&early).unwrap() == old());
        assert!(rank.ferry.to_vec(&output).unwrap() == sent(LEN));
        rank.ferry.synchronize().unwrap();
    };
    play(subject, sends(LEN));
}

#[test]
fn a_launch_that_comes_too_early_is_a_bad_one_until_the_message_is_there() {
    let subject = |rank: &mut Subject| {
        let (input, output, graph) = rank.step();
        let transfer = rank.group.start_recv(1, input);
        for _ in 0..3 {
            graph.launch();
            assert_too_early(rank.ferry.to_vec(&output));
        }
        rank.let_the_peer_come();
        assert_too_early(transfer.wait());
        assert_too_early(rank.ferry.to_vec(&output));
        graph.launch();
        assert!(rank.ferry.to_vec(&output).unwrap() == sent(LEN));
        rank.ferry.synchronize().unwrap();
    };
    play(subject, sends(LEN));
}

#[test]
fn a_copy_of_its_output_fails_also_if_an_earlier_launch_hides_it() {
    let subject = |rank: &mut Subject| {
        let (input, output, graph) = rank.step();
        let mut further = rank.buffer(&[0; LEN]);
        rank.launch_slowly(&graph);
        let transfer = rank.group.start_recv(1, input);
        graph.launch();
        let receipt = rank.ferry.copy(&output, &mut further).unwrap();
        assert_too_early(receipt.wait());
        assert_too_early(rank.ferry.to_vec(&further));
        rank.let_the_peer_come();
        assert_too_early(transfer.wait());
    };
    play(subject, sends(LEN));
}

#[test]
fn synchronize_tells_of_such_a_launch_once_also_if_its_graph_is_gone() {
    let subject = |rank: &mut Subject| {
        let (input, output, graph) = rank.step();
        let transfer = rank.group.start_recv(1, input);
        graph.launch();
        drop(graph);
        assert_too_early(rank.ferry.synchronize());
        rank.ferry.synchronize().unwrap();
        assert_too_early(rank.ferry.to_vec(&output));
        rank.let_the_peer_come();
        assert_too_early(transfer.wait());
    };
    play(subject, sends(LEN));
}

#[test]
fn a_launch_that_writes_the_destination_or_lends_it_to_kernels_is_too_early_too() {
    for has_kernels in [false, true] {
        let subject = |rank: &mut Subject| {
            let (source, mut input) = (rank.buffer(&old()), rank.buffer(&[0; LEN]));
            let graph = match has_kernels {
                true => rank.graph_of(|_| input.use_on(&rank.stream, |_| ()).unwrap()),
                false => rank.copying(&source, &mut input),
            };
            rank.launch_slowly(&graph);
            let transfer = rank.group.start_recv(1, input);
            graph.launch();
            rank.let_the_peer_come();
            drop(transfer);
            let outcome = rank.ferry.synchronize();
            assert!(matches!(outcome, Err(Error::Unreported { .. })));
            assert_too_early(outcome);
        };
        play(subject, sends(LEN));
    }
}

#[test]
fn a_graph_goes_on_with_the_blocks_that_a_batch_leaves_alone() {
    for (block, is_in_use) in [(2, false), (4, true)] {
        let subject = |rank: &mut Subject| {
            let (mut pool, mut output) = (rank.buffer(&old()), rank.buffer(&[0; 2 * BLOCK]));
            let map = blocks(&[(0, 0), (4, 1)]);
            rank.ferry.copy_blocks(&pool, &mut output, &map).unwrap();
            let graph = rank.graph_of(|ferry| {
                pool.use_on(&rank.stream, |_| ()).unwrap();
                ferry.copy_blocks(&pool, &mut output, &map).unwrap();
            });
            let finish = rank.start_recv_block(pool, block);
            graph.launch();
            let read = rank.ferry.to_vec(&output);
            rank.let_the_peer_come();
            if is_in_use {
                assert_too_early(read);
                return assert_too_early(finish());
            }
            let mut expected = old();
            assert!(
                read.unwrap() == [&expected[..BLOCK], &expected[4 * BLOCK..][..BLOCK]].concat()
            );
            expected[block * BLOCK..][..BLOCK].copy_from_slice(&sent(BLOCK));
            assert!(rank.ferry.to_vec(&finish().unwrap()).unwrap() == expected);
        };
        play(subject, sends(BLOCK));
    }
}

#[test]
fn a_send_has_what_the_launches_before_it_wrote_and_not_those_after() {
    for is_a_batch in [false, true] {
        let subject = |rank: &mut Subject| {
            let (mut input, output, graph) = rank.step();
            let next = rank.buffer(&sent(LEN));
            rank.launch_slowly(&graph);
            let finish: Box<dyn FnOnce() -> Result<DeviceBuffer<u8>>> = if is_a_batch {
                let mut batch = Batch::new();
                let ends = (batch.source(output), batch.add_to_message(LEN).unwrap());
                batch.copy(ends.0, ends.1).unwrap();
                let transfer = rank.group.start_send_batch(1, batch);
                Box::new(move || transfer.wait()?.take(ends.0))
            } else {
                let transfer = rank.group.start_send(1, output);
                Box::new(move || transfer.wait())
            };
            rank.ferry.copy(&next, &mut input).unwrap();
            graph.launch();
            rank.let_the_peer_come();
            assert!(rank.ferry.to_vec(&finish().unwrap()).unwrap() == sent(LEN));
        };
        play(subject, expects(old()));
    }
}

#[test]
fn a_send_with_no_room_for_its_copy_fails_at_both_ends() {
    let subject = |rank: &mut Subject| {
        let mut large = rank.ferry.alloc::<u8>(0, LARGE).unwrap();
        let _graph = rank.graph_of(|_| large.use_on(&rank.stream, |_| ()).unwrap());
        let transfer = rank.group.start_send(1, large);
        rank.let_the_peer_come();
        assert!(matches!(transfer.wait(), Err(Error::OutOfMemory { .. })));
        rank.group.send(1, &rank.buffer(&old())).unwrap();
    };
    play_with(&short_of_memory(), subject, |ferry, group| {
        assert!(
            group
                .recv(0, &mut ferry.alloc::<u8>(1, LARGE).unwrap())
                .is_err()
        );
        expects(old())(ferry, group);
    });
}

#[test]
fn a_launch_is_bad_once_its_input_can_no_longer_arrive() {
    let subject = |rank: &mut Subject| {
        let (input, output, graph) = rank.step();
        let mut transfer = rank.group.start_recv(1, input);
        rank.let_the_peer_come();
        assert!(matches!(
            transfer.receipt(),
            Err(Error::LengthMismatch { .. })
        ));
        for _ in 0..2 {
            graph.launch();
            assert!(matches!(
                rank.ferry.to_vec(&output),
                Err(Error::HalfWritten { .. })
            ));
        }
    };
    play(subject, |ferry, group| {
        assert!(
            group
                .send(0, &ferry.alloc::<u8>(1, BLOCK).unwrap())
                .is_err()
        )
    });
}

#[test]
fn no_error_of_the_drivers_hides_an_early_launch() {
    for calls in 0..40 {
        let subject = |rank: &mut Subject| {
            let (input, output, graph) = rank.step();
            rank.sim
                .inject(Fault::fail(Target::AnyCall, 999).after(calls).times(1));
            let transfer = rank.group.start_recv(1, input);
            rank.sim.repair();
            graph.launch();
            let read = rank.ferry.to_vec(&output);
            _ = rank.group.barrier();
            assert!(
                read.is_err() && transfer.wait().is_err(),
                "after {calls} calls"
            );
        };
        play_with(&on(GEFORCE, &[0, 1]), subject, |ferry, group| {
            _ = group.send(0, &ferry.alloc_from(1, &sent(LEN)).unwrap());
        });
    }
}

#[test]
fn a_launch_is_bad_if_a_batch_has_no_room_for_its_message() {
    let subject = |rank: &mut Subject| {
        let (pool, mut output) = (
            rank.ferry.alloc::<u8>(0, LARGE).unwrap(),
            rank.buffer(&old()),
        );
        let graph = {
            let part = pool.view(..LEN).unwrap();
            rank.ferry.copy(&part, &mut output).unwrap();
            rank.graph_of(|ferry| _ = ferry.copy(&part, &mut output).unwrap())
        };
        let mut batch = Batch::new();
        let ends = (
            batch.add_to_message(LARGE).unwrap(),
            batch.destination(pool),
        );
        batch.copy(ends.0, ends.1).unwrap();
        let transfer = rank.group.start_recv_batch(1, batch);
        graph.launch();
        assert!(rank.ferry.to_vec(&output).is_err());
        rank.let_the_peer_come();
        assert!(matches!(transfer.wait(), Err(Error::OutOfMemory { .. })));
    };
    play_with(&short_of_memory(), subject, |ferry, group| {
        assert!(
            group
                .send(0, &ferry.alloc::<u8>(1, LARGE).unwrap())
                .is_err()
        );
    });
}

#[test]
fn many_receives_for_many_graphs_do_not_wait_for_a_launch() {
    const RECEIVES: usize = 200;
    let subject = |rank: &mut Subject| {
        let mut inputs = Vec::from_iter((0..RECEIVES).map(|_| rank.buffer(&old())));
        let (input, mut output, _) = rank.step();
        let capture = |_| {
            rank.graph_of(|ferry| {
                ferry.copy(&input, &mut output).unwrap();
                (inputs.iter_mut()).for_each(|input| input.use_on(&rank.stream, |_| ()).unwrap());
            })
        };
        let (graphs, began) = (Vec::from_iter((0..8).map(capture)), rank.sim.now());
        rank.launch_slowly(&graphs[0]);
        let transfers =
            Vec::from_iter((inputs.into_iter()).map(|input| rank.group.start_recv(1, input)));
        assert!(rank.sim.now() - began < LONG / 2);
        rank.let_the_peer_come();
        for transfer in transfers {
            assert!(rank.ferry.to_vec(&transfer.wait().unwrap()).unwrap() == sent(LEN));
        }
    };
    play_with(&on(NVLINK, &[0, 1]), subject, |ferry, group| {
        (0..RECEIVES).for_each(|_| sends(LEN)(ferry, group));
    });
}

#[test]
fn a_launch_is_bad_if_a_batch_has_another_instances_buffer() {
    let subject = |rank: &mut Subject| {
        let (input, output, graph) = rank.step();
        let mut batch = Batch::new();
        batch.source(Rig::new(NVLINK).alloc::<u8>(0, 1).unwrap());
        let ends = (batch.add_to_message(LEN).unwrap(), batch.destination(input));
        batch.copy(ends.0, ends.1).unwrap();
        let transfer = rank.group.start_recv_batch(1, batch);
        graph.launch();
        assert!(rank.ferry.to_vec(&output).is_err());
        rank.let_the_peer_come();
        assert!(matches!(transfer.wait(), Err(Error::WrongInstance { .. })));
    };
    play_with(&on(NVLINK, &[0, 1]), subject, |ferry, group| {
        assert!(group.send(0, &ferry.alloc::<u8>(1, LEN).unwrap()).is_err());
    });
}
