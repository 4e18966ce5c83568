//! Random programs that mix a group's started messages with the launches of graphs, some of which come too early.

use std::sync::mpsc::{Receiver, Sender, channel};

use fastrand::Rng;
use gpuferry::sim::{Options, Schedule, Simulator};
use gpuferry::{DeviceBuffer, Ferry, Group, Result, Ticket, Transfer};

use crate::setting;
use crate::support::*;

const LEN: usize = 3 * KIB + 1;
/// Each graph copies one to the next. The first is received into, and the others are sent.
const BUFFERS: usize = 3;

/// What the peer is to do next, with these bytes.
enum Order {
    Send(Vec<u8>),
    Expect(Vec<u8>),
}

enum Holder {
    Caller(DeviceBuffer<u8>),
    /// With the peer's order, until that has been given.
    Transfer(Transfer<DeviceBuffer<u8>>, Option<Order>),
    /// Its transfer has failed.
    Nobody,
}

#[derive(Default)]
struct Tally {
    bytes_compared: usize,
    errors: usize,
}

impl Tally {
    fn compare(&mut self, read: Result<Vec<u8>>, expected: &[u8]) {
        match read {
            Ok(bytes) => {
                assert!(bytes == expected, "wrong bytes, and no error");
                self.bytes_compared += bytes.len();
            }
            Err(_) => self.errors += 1,
        }
    }
}

fn join(sim: &Simulator, ticket: &Ticket, rank: usize) -> (Ferry, Group) {
    let ferry = small().simulator(sim).build().unwrap();
    let group = ferry.join_group(ticket, rank, 2, rank).unwrap();
    (ferry, group)
}

fn obey((ferry, mut group): (Ferry, Group), orders: Receiver<Order>) -> Tally {
    let mut tally = Tally::default();
    for order in orders {
        match order {
            Order::Send(bytes) => {
                _ = group
                    .send(0, &ferry.alloc_from(1, &bytes).unwrap())
                    .unwrap()
            }
            Order::Expect(bytes) => {
                let mut buffer = ferry.alloc::<u8>(1, LEN).unwrap();
                let received = group.recv(0, &mut buffer);
                tally.compare(received.and_then(|_| ferry.to_vec(&buffer)), &bytes);
            }
        }
    }
    tally
}

/// Every result is held against what it would be if each call took effect at once. It says too whether a launch came too early.
fn play(
    sim: &Simulator,
    (ferry, mut group): (Ferry, Group),
    peer: Sender<Order>,
    random: &mut Rng,
) -> (Tally, bool) {
    let new_bytes =
        |random: &mut Rng| Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(LEN));
    let mut expected = [(); BUFFERS].map(|()| new_bytes(random));
    let mut buffers = expected
        .each_ref()
        .map(|bytes| ferry.alloc_from(0, bytes).unwrap());
    let stream = ferry.stream(0).unwrap();
    let on_stream = ferry.with_stream(&stream).unwrap();
    let graphs = Vec::from_iter((1..BUFFERS).map(|to| {
        let [src, dst] = buffers.get_disjoint_mut([to - 1, to]).unwrap();
        ferry.prepare_for(src, dst, None).unwrap();
        CallersGraph::capture(sim, &stream, || _ = on_stream.copy(src, dst).unwrap())
    }));
    let (mut holders, mut copies, mut tally) =
        (buffers.map(Holder::Caller), Vec::new(), Tally::default());
    let (is_careless, mut was_early) = (random.bool(), false);
    // Sends match in order, so the peer hears of them in that order.
    let mut sends = std::collections::VecDeque::new();
    for step in 0..40 + BUFFERS {
        let index = step.checked_sub(40).unwrap_or(random.usize(..BUFFERS));
        let action = if step < 40 { random.usize(..5) } else { 0 };
        let is_receiving = matches!(holders[0], Holder::Transfer(..));
        if action >= 3 {
            let graph = random.usize(..graphs.len());
            if graph > 0 || !is_receiving || is_careless {
                was_early |= graph == 0 && is_receiving;
                graphs[graph].launch();
                expected[graph + 1] = expected[graph].clone();
            }
            continue;
        }
        holders[index] = match (
            std::mem::replace(&mut holders[index], Holder::Nobody),
            action,
        ) {
            (Holder::Transfer(transfer, order), _) => {
                (order.into_iter().chain(sends.drain(..)))
                    .for_each(|order| peer.send(order).unwrap());
                match action {
                    0 => transfer
                        .wait()
                        .inspect_err(|_| tally.errors += 1)
                        .map_or(Holder::Nobody, Holder::Caller),
                    _ => Holder::Transfer(transfer, None),
                }
            }
            (Holder::Caller(buffer), 0) => {
                tally.compare(ferry.to_vec(&buffer), &expected[index]);
                Holder::Caller(buffer)
            }
            (Holder::Caller(buffer), 1) => {
                let mut copy = ferry.alloc(0, LEN).unwrap();
                copies.push((
                    ferry.copy(&buffer, &mut copy).map(|_| copy),
                    expected[index].clone(),
                ));
                Holder::Caller(buffer)
            }
            (Holder::Caller(buffer), _) if index == 0 => {
                expected[0] = new_bytes(random);
                Holder::Transfer(
                    group.start_recv(1, buffer),
                    Some(Order::Send(expected[0].clone())),
                )
            }
            (Holder::Caller(buffer), _) => {
                sends.push_back(Order::Expect(expected[index].clone()));
                Holder::Transfer(group.start_send(1, buffer), None)
            }
            (Holder::Nobody, _) => Holder::Nobody,
        };
    }
    for (copy, expected) in copies {
        tally.compare(copy.and_then(|copy| ferry.to_vec(&copy)), &expected);
    }
    (tally, was_early)
}

fn simulate(seed: u64) -> Tally {
    let mut random = Rng::with_seed(seed);
    let description = random.choice([GEFORCE, NVLINK]).unwrap();
    let schedule = random
        .choice([Schedule::Timed, Schedule::Late, Schedule::Seeded(seed)])
        .unwrap();
    let options = Options::default().schedule(schedule);
    let sims = [(); 2].map(|()| Simulator::with_options(&machine(description), &options));
    let (ticket, (orders, heard)) = (Rig::new(NVLINK).ticket().unwrap(), channel());
    let story = format!("seed {seed}, {schedule:?} on {description}");
    let ((own, was_early), peers) = std::thread::scope(|threads| {
        let peer = threads.spawn(|| obey(join(&sims[1], &ticket, 1), heard));
        let own = threads.spawn(|| play(&sims[0], join(&sims[0], &ticket, 0), orders, &mut random));
        (own.join().expect(&story), peer.join().expect(&story))
    });
    let errors = own.errors + peers.errors;
    assert!(was_early || errors == 0, "{story}: an error with no cause");
    // A launch that comes too early may race with the message.
    for sim in sims.iter().filter(|_| errors == 0) {
        assert_eq!(sim.hazards(), [], "{story}");
    }
    Tally {
        bytes_compared: own.bytes_compared + peers.bytes_compared,
        errors,
    }
}

#[test]
fn started_messages_keep_their_place_among_launches_or_give_an_error() {
    let (first, count) = (
        setting("GPUFERRY_FIRST_SEED", 0),
        setting("GPUFERRY_PROGRAMS", 300) / 10,
    );
    let programs = Vec::from_iter((first..first + count).map(simulate));
    let bytes: usize = programs.iter().map(|tally| tally.bytes_compared).sum();
    let with_errors = programs.iter().filter(|tally| tally.errors > 0).count();
    println!(
        "simulated: {count} programs of started messages: {bytes} bytes compared and right; {with_errors} met an error, each after a launch that came too early"
    );
    assert!(
        bytes as u64 > count * 10_000 && with_errors > 0,
        "the programs hardly did anything"
    );
}
