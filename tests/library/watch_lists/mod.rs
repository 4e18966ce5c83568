//! A group's captured call sends nothing if a failure has reached its input, and is not harmed by any other failure.

mod started;

use std::time::Duration;

use gpuferry::sim::{Call, Fault, Options, Part, Simulator, Target};
use gpuferry::{Batch, Collective, DeviceBuffer, Error, Ferry, Group, Reduction, Route, Stream};

use crate::checksums::{Peephole, assert_names};
use crate::ranks::*;
use crate::support::*;

const LEN: usize = 5 * KIB;

/// Both ranks make the same calls, and only rank 0 has faults.
struct Rank<'a> {
    ferry: &'a Ferry,
    sim: &'a Simulator,
    stream: Stream,
    on_stream: Ferry,
    parent: Group,
    group: Group,
    /// On GPU 0, which is no rank's.
    source: DeviceBuffer<u8>,
    between: DeviceBuffer<u8>,
    input: DeviceBuffer<u8>,
    output: DeviceBuffer<u8>,
    peephole: Peephole,
}

fn with_ranks(members: &[Member], play: impl Fn(&mut Rank) + Sync) {
    try_with(members, |ferry, sim, group| {
        let mut parent = group.unwrap();
        let (gpu, own) = (parent.gpu(), message(parent.rank(), LEN));
        let stream = ferry.stream(gpu).unwrap();
        let on_stream = ferry.with_stream(&stream).unwrap();
        let [between, input, mut output] =
            [LEN, LEN, 2 * LEN].map(|len| ferry.alloc(gpu, len).unwrap());
        let source = ferry.alloc_from(0, &own).unwrap();
        for src in [&source, &between] {
            ferry.prepare_for(src, &input, None).unwrap();
        }
        play(&mut Rank {
            group: parent.split_onto(&on_stream, Some(0), 0).unwrap().unwrap(),
            peephole: Peephole::new(ferry, &mut output),
            ferry,
            sim,
            stream,
            on_stream,
            parent,
            source,
            between,
            input,
            output,
        });
    });
}

fn play(play: impl Fn(&mut Rank) + Sync) {
    with_ranks(&on("hgx-8xh100", &[1, 2]), play);
}

fn record_copy<'a>(
    ferry: &Ferry,
    src: &'a DeviceBuffer<u8>,
    dst: &'a mut DeviceBuffer<u8>,
) -> Batch<'a> {
    let mut batch = Batch::new();
    let ends = (batch.source(src), batch.destination(dst));
    batch.copy(ends.0, ends.1).unwrap();
    assert!(ferry.record_batch(&mut batch).unwrap());
    batch
}

impl Rank<'_> {
    /// Neither rank's failure can end the group before the other has captured its calls.
    fn capture(&mut self, calls: impl FnOnce(&mut Self)) -> CallersGraph {
        let graph = CallersGraph::capture(self.sim, &self.stream.clone(), || calls(self));
        self.parent.barrier().unwrap();
        graph
    }

    fn gather(&mut self) {
        self.group
            .collective(&Collective::all_gather(), &self.input, &mut self.output)
            .unwrap();
    }

    fn fetch(&mut self) {
        self.on_stream.copy(&self.source, &mut self.input).unwrap();
    }

    /// Makes one stream wait for another.
    fn join(&self, from: &Stream, to: &Stream) {
        let (driver, [from, to]) = (
            self.sim.driver(),
            [from, to].map(|stream| stream.as_raw() as u64),
        );
        driver
            .set_current_context(driver.stream_facts(from).unwrap().context)
            .unwrap();
        let event = driver.create_event(false).unwrap();
        driver.record_event(event, from).unwrap();
        driver.stream_wait_event(to, event).unwrap();
    }

    fn another_group(&mut self) -> Group {
        self.parent
            .split_onto(&self.on_stream, Some(0), 0)
            .unwrap()
            .unwrap()
    }

    fn inject(&self, fault: Fault) {
        if self.group.rank() == 0 {
            self.sim.inject(fault.times(1));
        }
    }

    fn break_once(&self) {
        self.inject(Fault::garble(Target::Direct).between(0, 1));
    }

    /// The first failure and the group's are each reported once.
    fn take_errors(&self) {
        assert!((0..3).any(|_| self.ferry.synchronize().is_ok()));
    }

    #[track_caller]
    fn assert_gathered(&mut self) {
        assert!(
            self.ferry.to_vec(&self.output).unwrap() == [message(0, LEN), message(1, LEN)].concat()
        );
        self.parent.barrier().unwrap();
    }

    #[track_caller]
    fn assert_nothing_was_sent(&mut self) {
        assert!(self.ferry.to_vec(&self.output).is_err());
        self.take_errors();
        let error = self.ferry.to_vec(&self.output).unwrap_err();
        assert!(matches!(error, Error::HalfWritten { .. }), "{error}");
        if self.group.rank() == 1 {
            assert!(
                error.rank() == Some(0) && error.to_string().contains("so has sent nothing"),
                "{error}"
            );
        }
        assert!(self.peephole.is_all_ones(self.ferry));
    }
}

#[test]
fn a_bad_copy_in_the_same_graph_fails_every_rank() {
    let members = on("hgx-8xh100", &[1, 2]);
    let with_aliases = changed(members.clone(), |member| {
        member.faults.push(Fault::missing(Part::HostPointers))
    });
    for (members, copies) in [(members, 1), (with_aliases, 3)] {
        with_ranks(&members, |rank| {
            let graph = rank.capture(|rank| {
                rank.gather();
                (0..copies).for_each(|_| rank.fetch());
                rank.gather();
            });
            graph.launch();
            rank.assert_gathered();
            rank.inject(
                Fault::garble(Target::Direct)
                    .between(0, 1)
                    .after(copies - 1),
            );
            graph.launch();
            rank.assert_nothing_was_sent();
        });
    }
}

#[test]
fn so_does_one_that_runs_beside_an_earlier_call() {
    play(|rank| {
        let side = rank.ferry.stream(rank.group.gpu()).unwrap();
        let on_side = rank.ferry.with_stream(&side).unwrap();
        let graph = rank.capture(|rank| {
            rank.join(&rank.stream, &side);
            on_side.copy(&rank.source, &mut rank.input).unwrap();
            rank.group
                .all_reduce(&mut rank.between, Reduction::Max)
                .unwrap();
            rank.join(&side, &rank.stream);
            rank.gather();
        });
        graph.launch();
        rank.assert_gathered();
        rank.break_once();
        graph.launch();
        rank.assert_nothing_was_sent();
    });
}

#[test]
fn so_does_one_in_another_graph_in_any_order_of_capture() {
    for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1]] {
        play(|rank| {
            let mut graphs = order.map(|step| {
                let graph = rank.capture(|rank| match step {
                    0 => drop(
                        rank.on_stream
                            .copy(&rank.source, &mut rank.between)
                            .unwrap(),
                    ),
                    1 => drop(rank.on_stream.copy(&rank.between, &mut rank.input).unwrap()),
                    _ => rank.gather(),
                });
                (step, graph)
            });
            graphs.sort_by_key(|graph| graph.0);
            graphs.iter().for_each(|graph| graph.1.launch());
            rank.assert_gathered();
            rank.break_once();
            graphs.iter().for_each(|graph| graph.1.launch());
            rank.assert_nothing_was_sent();
        });
    }
}

#[test]
fn so_does_one_in_a_later_graph_that_a_launch_waits_for_halfway() {
    // The first call must be over before the copy is.
    let members = changed(on("hgx-8xh100", &[1, 2]), |member| {
        member.options = Options::default().hardware_queues(32)
    });
    with_ranks(&members, |rank| {
        let (driver, side) = (
            rank.sim.driver(),
            rank.ferry.stream(rank.group.gpu()).unwrap(),
        );
        let [main_handle, side_handle] = [&rank.stream, &side].map(|stream| stream.as_raw() as u64);
        driver
            .set_current_context(driver.stream_facts(main_handle).unwrap().context)
            .unwrap();
        let fetched = driver.create_event(false).unwrap();
        driver.record_event(fetched, side_handle).unwrap();
        let gathering = rank.capture(|rank| {
            rank.group
                .all_reduce(&mut rank.between, Reduction::Max)
                .unwrap();
            driver
                .stream_wait_external_event(main_handle, fetched)
                .unwrap();
            rank.gather();
        });
        let fetching = rank.capture(Rank::fetch);
        rank.break_once();
        rank.inject(Fault::delay(Target::Direct, Duration::from_millis(50)).between(0, 1));
        fetching.launch_on(&side);
        driver.record_event(fetched, side_handle).unwrap();
        gathering.launch();
        rank.assert_nothing_was_sent();
    });
}

#[test]
fn so_does_a_plain_copy_that_is_still_in_flight() {
    for (earlier, is_direct) in [(0, true), (0, false), (100, true)] {
        play(|rank| {
            let graph = rank.capture(Rank::gather);
            (0..earlier).for_each(|_| rank.fetch());
            rank.break_once();
            let dst = if is_direct {
                &mut rank.input
            } else {
                &mut rank.between
            };
            let _receipt = rank.ferry.copy(&rank.source, dst).unwrap();
            let _onward =
                (!is_direct).then(|| rank.ferry.copy(&rank.between, &mut rank.input).unwrap());
            graph.launch();
            // That comes too late for the launch.
            _ = rank.ferry.fill(&mut rank.input, 0);
            rank.assert_nothing_was_sent();
        });
    }
}

#[test]
fn so_does_a_replay() {
    play(|rank| {
        let graph = rank.capture(Rank::gather);
        let mut batch = record_copy(rank.ferry, &rank.source, &mut rank.input);
        rank.ferry.replay_batch(&mut batch).unwrap();
        if rank.group.rank() == 0 {
            rank.sim.inject(Fault::garble(Target::Direct).between(0, 1));
        }
        let _receipt = rank.ferry.replay_batch(&mut batch).unwrap();
        graph.launch();
        drop(batch);
        rank.assert_nothing_was_sent();
    });
}

#[test]
fn so_does_a_call_that_has_failed() {
    for is_reviewed in [false, true] {
        play(|rank| {
            let graph = rank.capture(Rank::gather);
            rank.inject(Fault::fail(Call::LaunchKernel, 999).after(1));
            let outcome = rank.ferry.copy(&rank.source, &mut rank.input);
            assert_eq!(outcome.is_err(), rank.group.rank() == 0);
            if is_reviewed {
                rank.ferry.synchronize().unwrap();
            }
            graph.launch();
            rank.assert_nothing_was_sent();
        });
    }
}

#[test]
fn so_does_another_groups_call() {
    for is_captured in [false, true] {
        play(|rank| {
            let mut other = rank.another_group();
            other.set_queued(true).unwrap();
            // Rank 1 never sends, and its input stays as it is.
            let mut receive = |rank: &mut Rank| {
                (rank.group.rank() == 0).then(|| other.recv(1, &mut rank.input).unwrap())
            };
            let graph = rank.capture(Rank::gather);
            let receiving = is_captured.then(|| rank.capture(|rank| drop(receive(rank))));
            let _receipt = receiving.as_ref().map_or_else(
                || receive(rank),
                |graph| {
                    graph.launch();
                    None
                },
            );
            graph.launch();
            rank.parent.barrier().unwrap();
            if rank.group.rank() == 1 {
                other.abort();
            }
            rank.assert_nothing_was_sent();
        });
    }
}

#[test]
fn so_does_another_groups_call_in_the_launch_before() {
    play(|rank| {
        let mut other = rank.another_group();
        let graph = rank.capture(|rank| {
            rank.gather();
            if rank.group.rank() == 0 {
                other.recv(1, &mut rank.input).unwrap();
            }
        });
        graph.launch();
        rank.parent.barrier().unwrap();
        if rank.group.rank() == 1 {
            other.abort();
        }
        rank.take_errors();
        graph.launch();
        rank.assert_nothing_was_sent();
    });
}

#[test]
fn a_lost_verdict_does_not_let_a_launch_send_ones() {
    play(|rank| {
        let graph = rank.capture(Rank::gather);
        if rank.group.rank() == 0 {
            rank.sim.inject(Fault::drop(Call::LaunchKernel));
        }
        rank.break_once();
        rank.fetch();
        graph.launch();
        assert!(rank.ferry.to_vec(&rank.output).is_err());
        // Rank 0's context can no longer destroy it.
        std::mem::forget(graph);
    });
}

#[test]
fn a_launch_succeeds_once_the_copy_has_been_made_again() {
    play(|rank| {
        let graph = rank.capture(Rank::gather);
        rank.break_once();
        let outcome = rank
            .ferry
            .copy(&rank.source, &mut rank.input)
            .unwrap()
            .wait();
        assert_eq!(outcome.is_err(), rank.group.rank() == 0);
        rank.fetch();
        graph.launch();
        rank.assert_gathered();
    });
}

#[test]
fn a_launch_succeeds_once_the_same_recording_has_been_replayed_well() {
    play(|rank| {
        let (graph, ferry) = (
            rank.capture(Rank::gather),
            rank.ferry.with_route(Route::Direct),
        );
        let mut batch = record_copy(&ferry, &rank.source, &mut rank.input);
        for is_bad in [rank.group.rank() == 0, false] {
            if is_bad {
                rank.sim
                    .inject(Fault::garble(Target::Direct).between(0, 1).times(1));
            }
            assert_eq!(
                ferry.replay_batch(&mut batch).unwrap().wait().is_err(),
                is_bad
            );
            ferry.reprobe();
        }
        graph.launch();
        drop(batch);
        rank.assert_gathered();
    });
}

#[test]
fn a_graph_whose_bytes_have_been_copied_on_may_fail_later() {
    play(|rank| {
        let graph = rank.capture(Rank::gather);
        let filling = rank.capture(|rank| {
            drop(
                rank.on_stream
                    .copy(&rank.source, &mut rank.between)
                    .unwrap(),
            )
        });
        filling.launch();
        rank.ferry
            .copy(&rank.between, &mut rank.input)
            .unwrap()
            .wait()
            .unwrap();
        rank.break_once();
        filling.launch();
        rank.take_errors();
        graph.launch();
        rank.assert_gathered();
    });
}

#[test]
fn a_list_grows_with_its_familys_graphs_and_not_with_their_calls() {
    play(|rank| {
        let before = rank.sim.usage().pinned_bytes;
        let step = |rank: &mut Rank| {
            (0..20).for_each(|_| rank.fetch());
            rank.gather();
        };
        let graphs = Vec::from_iter((0..40).map(|_| rank.capture(step)));
        // A ledger takes 128 bytes, and a slot in each of the lists would take 1000.
        let bytes = rank.sim.usage().pinned_bytes - before;
        assert!(bytes < 40 * 20 * 500, "{bytes}");
        rank.break_once();
        graphs[39].launch();
        rank.assert_nothing_was_sent();
    });
}

#[test]
fn a_launch_succeeds_once_another_graph_has_mended_its_input() {
    play(|rank| {
        let [fetching, gathering] = [Rank::fetch, Rank::gather].map(|call| rank.capture(call));
        rank.break_once();
        for is_bad in [rank.group.rank() == 0, false] {
            fetching.launch();
            assert_eq!(rank.ferry.synchronize().is_err(), is_bad);
        }
        gathering.launch();
        rank.assert_gathered();
    });
}

#[test]
fn a_failure_elsewhere_is_harmless_though_it_has_a_ledger_that_was_watched() {
    for is_captured in [false, true] {
        play(|rank| {
            let graph = rank.capture(Rank::gather);
            if is_captured {
                rank.capture(Rank::fetch).launch();
            } else {
                rank.fetch();
            }
            // Every ledger that the pool has is used again.
            let ferry = rank.ferry;
            ferry.synchronize().unwrap();
            std::thread::sleep(Duration::from_millis(50));
            if rank.group.rank() == 0 {
                rank.sim.inject(Fault::garble(Target::Direct).between(0, 1));
            }
            let receipts = Vec::from_iter(
                (0..8).map(|_| ferry.copy(&rank.source, &mut rank.between).unwrap()),
            );
            graph.launch_on(&rank.stream);
            if rank.group.rank() == 0 {
                receipts
                    .into_iter()
                    .for_each(|receipt| assert_names(receipt.wait(), "GPU 0 to GPU 1"));
            }
            graph.launch();
            rank.assert_gathered();
        });
    }
}

#[test]
fn a_new_group_can_take_over_the_buffers_until_the_old_graph_is_launched_again() {
    play(|rank| {
        let in_place = |rank: &mut Rank| {
            for buffer in [&mut rank.between, &mut rank.input] {
                rank.group.all_reduce(buffer, Reduction::Max).unwrap();
            }
        };
        let old = rank.capture(in_place);
        rank.group.abort();
        if rank.group.rank() == 0 {
            old.launch();
        }
        rank.take_errors();
        rank.group = rank.another_group();
        rank.fetch();
        let new = rank.capture(Rank::gather);
        new.launch();
        rank.assert_gathered();
        if rank.group.rank() == 0 {
            old.launch();
        }
        new.launch();
        rank.assert_nothing_was_sent();
    });
}
