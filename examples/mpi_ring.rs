//! Passes a buffer round a ring of processes, one on each GPU, and checks every byte at each step.
//!
//!     mpirun -n 4 target/debug/examples/mpi_ring FILE [LAPS]
//!
//! The ranks meet through FILE, which must not exist yet and which all of them can see. A program
//! that links MPI would broadcast the ticket's bytes instead.

use std::path::Path;
use std::time::{Duration, Instant};

use gpuferry::placement::Placement;
use gpuferry::{Ferry, Ticket};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const LEN: usize = 1 << 18;
const DEADLINE: Duration = Duration::from_secs(20);

fn meet(ferry: &Ferry, rank: usize, file: &Path) -> Outcome<Ticket> {
    if rank == 0 {
        // Renamed into place, so that nobody reads half of it.
        let draft = file.with_extension("draft");
        std::fs::write(&draft, ferry.ticket()?.to_bytes())?;
        std::fs::rename(draft, file)?;
    }
    let started = Instant::now();
    while !file.exists() && started.elapsed() < DEADLINE {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(Ticket::from_bytes(&std::fs::read(file)?)?)
}

fn numbers_of(rank: usize) -> Vec<u64> {
    (0..LEN)
        .map(|index| ((rank * LEN + index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .collect()
}

fn run() -> Outcome {
    let mut arguments = std::env::args().skip(1);
    let file = arguments
        .next()
        .ok_or("usage: mpirun -n 4 mpi_ring FILE [LAPS]")?;
    let laps: usize = arguments.next().map_or(Ok(1), |laps| laps.parse())?;
    let size: usize = std::env::var("OMPI_COMM_WORLD_SIZE")
        .map_err(|_| "start it with Open MPI's mpirun")?
        .parse()?;
    let me = Placement::from_env()?;
    let (rank, gpu) = (
        me.rank().global().ok_or("the launcher gave no rank")?,
        me.cuda_ordinal().ok_or("this rank has no GPU")?,
    );

    let ferry = Ferry::builder().timeout(DEADLINE).build()?;
    let mut group = ferry.join_group(&meet(&ferry, rank, file.as_ref())?, rank, size, gpu)?;
    println!(
        "rank {rank} has joined on GPU {gpu}, as process {}",
        std::process::id()
    );
    let (mut held, mut incoming) = (ferry.alloc(gpu, LEN)?, ferry.alloc(gpu, LEN)?);
    ferry.upload(&numbers_of(rank), &mut held)?;
    for step in 1..=laps * size {
        group.exchange(
            (rank + 1) % size,
            &held,
            (rank + size - 1) % size,
            &mut incoming,
        )?;
        std::mem::swap(&mut held, &mut incoming);
        if ferry.to_vec(&held)? != numbers_of((rank + size - step % size) % size) {
            return Err(format!("wrong bytes at step {step}").into());
        }
    }
    println!("rank {rank} has its own buffer back, and every byte was right at every step");
    Ok(())
}

fn main() -> std::process::ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("a rank has failed: {error}");
            std::process::ExitCode::FAILURE
        },
        |()| std::process::ExitCode::SUCCESS,
    )
}
