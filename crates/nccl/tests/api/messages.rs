//! Sends and receives, alone and in groups.

use crate::support::*;

struct Message {
    from: usize,
    to: usize,
    bytes: Vec<u8>,
    ends: [Buffer; 2],
}

impl Message {
    fn new(ranks: &[Rank], (from, to, len): (usize, usize, usize)) -> Self {
        let bytes = random(len);
        let ends = [ranks[from].buffer(&bytes), ranks[to].buffer(&random(len))];
        Self {
            from,
            to,
            bytes,
            ends,
        }
    }

    /// Makes the ends that are this rank's.
    fn post(&self, rank: &Rank) {
        if rank.number == self.from {
            ok(rank.send(&self.ends[0], self.bytes.len(), self.to));
        }
        if rank.number == self.to {
            ok(rank.recv(&self.ends[1], self.bytes.len(), self.from));
        }
    }

    fn has_arrived(&self) -> bool {
        self.ends[1].read::<u8>() == self.bytes
    }
}

/// Rank 0 lists its messages in one group. Rank 1 makes a call for each, and answers only after it has received all.
fn check_a_group_against_single_calls(ranks: &[Rank]) {
    let shapes = [
        (0, 1, 70_001),
        (0, 1, 3),
        (0, 1, 300_000),
        (1, 0, 5000),
        (1, 0, 90_001),
    ];
    let messages = shapes.map(|shape| Message::new(ranks, shape));
    std::thread::scope(|threads| {
        threads.spawn(|| messages.iter().for_each(|each| each.post(&ranks[1])));
        ok(ncclGroupStart());
        for index in [3, 0, 4, 1, 2] {
            messages[index].post(&ranks[0]);
        }
        ok(ncclGroupEnd());
    });
    assert!(messages.iter().all(Message::has_arrived));
}

/// Each rank has more messages than one launch takes, some of them empty and some to itself, in nested groups.
fn check_many_messages(ranks: &[Rank]) {
    let size = ranks.len();
    let shape = |index: usize| (index % size, index / size % size, index * 977 % 7 * 1301);
    let messages =
        Vec::from_iter((0..12 * size * size).map(|index| Message::new(ranks, shape(index))));
    let sums = Vec::from_iter(ranks.iter().map(|rank| rank.buffer(&[1_u8])));
    together(ranks, |rank| {
        // The collective has another place among the messages in each rank.
        let (before, after) = messages.split_at(rank.number * 7);
        before.iter().for_each(|each| each.post(rank));
        ok(ncclGroupStart());
        ok(rank.sum(&sums[rank.number], 1, U8));
        after.iter().for_each(|each| each.post(rank));
        ncclGroupEnd()
    });
    assert!(messages.iter().all(Message::has_arrived));
    assert_eq!(sums[0].read::<u8>(), [size as u8]);
}

/// The receive is on the null stream, and only the send on the stream that has filled both buffers.
fn check_that_a_group_joins_its_streams(ranks: &[Rank]) {
    let messages = [(0, 1, 9001), (1, 0, 9001)].map(|shape| Message::new(ranks, shape));
    together(&ranks[..2], |rank| {
        let (own, peer) = (rank.number, 1 - rank.number);
        ok(ncclRecv(
            messages[peer].ends[1].start,
            9001,
            U8,
            peer as i32,
            rank.comm,
            0,
        ));
        rank.send(&messages[own].ends[0], 9001, peer)
    });
    assert!(messages.iter().all(Message::has_arrived));
}

fn check_messages(gpus: &[i32]) {
    let ranks = ranks_on(gpus);
    check_a_group_against_single_calls(&ranks);
    check_many_messages(&ranks);
    check_that_a_group_joins_its_streams(&ranks);
    together(&[], |_| 0);
    destroy(ranks);
}

#[test]
fn kernels_match_messages_however_they_are_grouped() {
    run_on("4xa100-mesh", || check_messages(&[0, 1, 2]));
}

#[test]
fn the_host_matches_messages_however_they_are_grouped() {
    run_on("1xh100", || check_messages(&[0, 0]));
}
