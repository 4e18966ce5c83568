//! The same for a graph whose memory a group's started message uses.

use gpuferry::Transfer;

use super::*;

/// For programs in which one stream goes on while another waits for a peer.
fn play_with_queues_to_spare(play: impl Fn(&mut Rank) + Sync) {
    let members = changed(on("hgx-8xh100", &[1, 2]), |member| {
        member.options = member.options.clone().hardware_queues(32);
    });
    with_ranks(&members, play);
}

impl Rank<'_> {
    /// Rank 0 starts to receive into a buffer, which its graphs go on using.
    fn start_to_receive(
        &mut self,
        buffer: fn(&mut Self) -> &mut DeviceBuffer<u8>,
    ) -> Option<Transfer<DeviceBuffer<u8>>> {
        let spare = self.ferry.alloc(self.group.gpu(), LEN).unwrap();
        let taken = (self.group.rank() == 0).then(|| std::mem::replace(buffer(self), spare));
        taken.map(|buffer| self.parent.start_recv(1, buffer))
    }

    /// Rank 1 sends rank 0's input, once that rank has got this far.
    fn deliver(&mut self, transfer: Option<Transfer<DeviceBuffer<u8>>>) -> gpuferry::Result<()> {
        self.parent.barrier().unwrap();
        let Some(transfer) = transfer else {
            let bytes = self.ferry.alloc_from(2, &message(0, LEN)).unwrap();
            return self.parent.send(0, &bytes).map(drop);
        };
        transfer.wait().map(drop)
    }
}

#[test]
fn a_launch_before_a_started_receive_has_arrived_fails_every_rank() {
    for has_kernels in [false, true] {
        play(|rank| {
            let graph = rank.capture(|rank| {
                rank.between.use_on(&rank.stream, |_| ()).unwrap();
                rank.gather();
            });
            rank.fetch();
            let transfer = match has_kernels {
                true => rank.start_to_receive(|rank| &mut rank.between),
                false => rank.start_to_receive(|rank| &mut rank.input),
            };
            graph.launch();
            rank.assert_nothing_was_sent();
            assert_eq!(rank.deliver(transfer).is_err(), rank.group.rank() == 0);
        });
    }
}

#[test]
fn a_started_receive_neither_waits_for_an_earlier_launch_nor_ends_it() {
    play(|rank| {
        let graph = rank.capture(Rank::gather);
        let mut input = None;
        rank.fetch();
        for _ in 0..3 {
            let is_first = rank.group.rank() == 0;
            let mut transfer = None;
            if is_first {
                rank.inject(Fault::delay(Target::Graph, Duration::from_millis(50)));
                graph.launch();
                let spare = rank.ferry.alloc(1, LEN).unwrap();
                let buffer =
                    (input.take()).unwrap_or_else(|| std::mem::replace(&mut rank.input, spare));
                transfer = Some(rank.parent.start_recv(1, buffer));
            }
            // That launch cannot end before this.
            rank.parent.barrier().unwrap();
            if !is_first {
                graph.launch();
            }
            rank.assert_gathered();
            match transfer {
                Some(transfer) => input = Some(transfer.wait().unwrap()),
                None => {
                    _ = rank
                        .parent
                        .send(0, &rank.ferry.alloc_from(2, &message(0, LEN)).unwrap())
                        .unwrap()
                }
            }
        }
        graph.launch();
        rank.assert_gathered();
    });
}

#[test]
fn stale_bytes_are_not_sent_by_way_of_another_graph_or_a_plain_copy() {
    for (is_copied, is_too_early) in [(false, true), (true, true), (true, false)] {
        play(|rank| {
            let mut third = rank.ferry.alloc(rank.group.gpu(), LEN).unwrap();
            rank.ferry.copy(&rank.source, &mut rank.between).unwrap();
            let feeder = rank.capture(|rank| {
                let dst = if is_copied {
                    &mut third
                } else {
                    &mut rank.input
                };
                rank.on_stream.copy(&rank.between, dst).unwrap();
            });
            let graph = rank.capture(Rank::gather);
            rank.inject(Fault::delay(Target::Graph, Duration::from_millis(50)));
            feeder.launch();
            let transfer = rank.start_to_receive(|rank| &mut rank.between);
            if is_too_early {
                feeder.launch();
            }
            if is_copied {
                rank.ferry.copy(&third, &mut rank.input).unwrap();
            }
            graph.launch();
            match is_too_early {
                true => rank.assert_nothing_was_sent(),
                false => rank.assert_gathered(),
            }
            assert_eq!(
                rank.deliver(transfer).is_err(),
                is_too_early && rank.group.rank() == 0
            );
        });
    }
}

#[test]
fn one_graph_runs_while_the_input_of_another_that_shares_its_memory_is_received() {
    play(|rank| {
        let other = rank.capture(|rank| {
            rank.on_stream.copy(&rank.between, &mut rank.input).unwrap();
            rank.gather();
        });
        let graph = rank.capture(Rank::gather);
        rank.ferry.copy(&rank.source, &mut rank.between).unwrap();
        other.launch();
        let transfer = rank.start_to_receive(|rank| &mut rank.between);
        graph.launch();
        rank.assert_gathered();
        rank.deliver(transfer).unwrap();
        other.launch();
        rank.assert_gathered();
    });
}

#[test]
fn a_started_send_does_not_wait_for_the_launch_that_writes_its_bytes() {
    play(|rank| {
        let graph = rank.capture(Rank::gather);
        rank.fetch();
        let mut transfer = None;
        if rank.group.rank() == 0 {
            graph.launch();
            let output = std::mem::replace(&mut rank.output, rank.ferry.alloc(1, 0).unwrap());
            transfer = Some(rank.parent.start_send(1, output));
        }
        // That launch cannot end before this.
        rank.parent.barrier().unwrap();
        match transfer {
            Some(transfer) => rank.output = transfer.wait().unwrap(),
            None => {
                graph.launch();
                rank.output = rank.parent.recv_new(0).unwrap();
            }
        }
        rank.assert_gathered();
    });
}

#[test]
fn a_started_send_does_not_wait_for_a_later_launch_on_its_groups_stream() {
    play_with_queues_to_spare(|rank| {
        let mut on_stream = rank.another_group();
        let graph = rank.capture(Rank::gather);
        rank.fetch();
        graph.launch();
        if rank.group.rank() == 0 {
            let output = std::mem::replace(&mut rank.output, rank.ferry.alloc(1, 0).unwrap());
            let transfer = on_stream.start_send(1, output);
            graph.launch();
            rank.parent.barrier().unwrap();
            rank.output = transfer.wait().unwrap();
        } else {
            rank.parent.barrier().unwrap();
            on_stream.recv_new::<u8>(0).unwrap();
            graph.launch();
        }
        rank.assert_gathered();
    });
}

#[test]
fn a_running_launch_holds_up_neither_a_copy_of_its_output_nor_a_receive_for_an_idle_graph() {
    for is_for_the_idle_graph in [false, true] {
        play_with_queues_to_spare(|rank| {
            let mut state = rank.ferry.alloc::<u8>(rank.group.gpu(), 2 * LEN).unwrap();
            let _idle = rank.capture(|rank| rank.between.use_on(&rank.stream, |_| ()).unwrap());
            let graph = rank.capture(|rank| {
                state.use_on(&rank.stream, |_| ()).unwrap();
                rank.gather();
            });
            rank.ferry.copy(&rank.output, &mut state).unwrap();
            rank.fetch();
            let (is_first, mut for_itself) = (rank.group.rank() == 0, None);
            if is_first {
                graph.launch();
            }
            if !is_for_the_idle_graph {
                for_itself = Some(rank.start_to_receive(|rank| &mut rank.input));
            }
            rank.ferry.copy(&rank.output, &mut state).unwrap();
            if is_for_the_idle_graph {
                let transfer = rank.start_to_receive(|rank| &mut rank.between);
                rank.deliver(transfer).unwrap();
            }
            // That launch cannot end before this.
            rank.parent.barrier().unwrap();
            if !is_first {
                graph.launch();
            }
            rank.assert_gathered();
            for_itself
                .map_or(Ok(()), |transfer| rank.deliver(transfer))
                .unwrap();
        });
    }
}

#[test]
fn a_launch_after_a_lost_message_sends_nothing() {
    play(|rank| {
        let graph = rank.capture(|rank| {
            rank.between.use_on(&rank.stream, |_| ()).unwrap();
            rank.gather();
        });
        rank.fetch();
        let lost = match rank.start_to_receive(|rank| &mut rank.between) {
            Some(transfer) => transfer.wait().map(drop),
            None => (rank.parent.send(0, &rank.ferry.alloc::<u8>(2, 1).unwrap())).map(drop),
        };
        assert!(matches!(lost, Err(Error::LengthMismatch { .. })));
        graph.launch();
        rank.assert_nothing_was_sent();
        rank.parent.barrier().unwrap();
    });
}
