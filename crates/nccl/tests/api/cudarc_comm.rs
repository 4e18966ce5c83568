//! A program on cudarc's `Comm`, which knows nothing of gpuferry.

use cudarc::driver::{CudaContext, CudaSlice};
use cudarc::nccl::{Comm, Id, ReduceOp, group_end, group_start};
use gpuferry::Reduction;

use crate::reductions::{random_elements, reduced};
use crate::support::{GEFORCE, run_on};

const SIZE: usize = 3;
const PART: usize = 1001;

fn play(comm: &Comm, inputs: &[Vec<i32>]) {
    let (rank, stream) = (comm.rank(), comm.stream());
    let read = |buffer: &CudaSlice<i32>| {
        let elements = stream.clone_dtoh(buffer).unwrap();
        stream.synchronize().map(|()| elements).unwrap()
    };
    let (own, sums) = (
        stream.clone_htod(&inputs[rank]).unwrap(),
        reduced(inputs, Reduction::Sum),
    );
    let [mut part, mut whole, mut all] =
        [PART, SIZE * PART, SIZE * SIZE * PART].map(|len| stream.alloc_zeros(len).unwrap());

    comm.all_reduce(&own, &mut whole, &ReduceOp::Sum).unwrap();
    assert!(read(&whole) == sums);
    comm.reduce_scatter(&own, &mut part, &ReduceOp::Sum)
        .unwrap();
    assert!(read(&part) == sums[rank * PART..][..PART]);
    comm.all_gather(&own, &mut all).unwrap();
    assert!(read(&all) == inputs.concat());
    comm.reduce(&own, (rank == 2).then_some(&mut whole), &ReduceOp::Max, 2)
        .unwrap();
    assert!(rank != 2 || read(&whole) == reduced(inputs, Reduction::Max));
    comm.broadcast((rank == 1).then_some(&own), &mut whole, 1)
        .unwrap();
    assert!(read(&whole) == inputs[1]);

    let (next, previous) = ((rank + 1) % SIZE, (rank + SIZE - 1) % SIZE);
    group_start().unwrap();
    comm.send(&own, next as i32).unwrap();
    comm.recv(&mut whole, previous as i32).unwrap();
    group_end().unwrap();
    assert!(read(&whole) == inputs[previous]);
}

#[test]
fn a_thread_for_each_rank_runs_every_call_and_drops_its_comm() {
    let log = run_on(GEFORCE, || {
        let (id, random) = (Id::new().unwrap(), &mut fastrand::Rng::with_seed(1));
        let inputs = &[(); SIZE].map(|()| random_elements(random, SIZE * PART));
        std::thread::scope(|threads| {
            for rank in 0..SIZE {
                threads.spawn(move || {
                    let stream = CudaContext::new(3 * rank).unwrap().default_stream();
                    play(&Comm::from_rank(stream, rank, SIZE, id).unwrap(), inputs);
                });
            }
        });
    });
    log.inspect(|log| assert!(log.contains("gpuferry serves"), "{log}"));
}
