//! Starts an example once for each GPU, and joins those processes in a group.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;

use gpuferry::cudarc::driver::{CudaContext, CudaStream};
use gpuferry::{Ferry, Group, Ticket};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const MOST_RANKS: usize = 4;

/// Runs `work` in a process for each of the first GPUs, with a stream on that GPU. Rank n has GPU n.
pub fn run(work: fn(&Ferry, Group, &Arc<CudaStream>) -> Outcome) -> Outcome {
    // First, since it reports a missing driver where cudarc would panic.
    let ferry = Ferry::new().map_err(|error| error.to_string())?;
    let size = ferry.topology().gpus().len().min(MOST_RANKS);
    let Some(rank) = std::env::args().nth(1) else {
        return start_ranks(&ferry.ticket()?, size);
    };
    let (rank, mut ticket) = (rank.parse()?, Vec::new());
    std::io::stdin().read_to_end(&mut ticket)?;
    let context = CudaContext::new(rank)?;
    // SAFETY: the examples order their streams themselves. cudarc's own events cannot be captured.
    unsafe { context.disable_event_tracking() };
    let group = ferry.join_group(&Ticket::from_bytes(&ticket)?, rank, size, rank)?;
    work(&ferry, group, &context.new_stream()?)
}

fn start_ranks(ticket: &Ticket, size: usize) -> Outcome {
    let mut ranks = Vec::new();
    for rank in 0..size {
        // A ticket is a secret, so it goes through a pipe and not on the command line.
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .arg(rank.to_string())
            .stdin(Stdio::piped())
            .spawn()?;
        child
            .stdin
            .take()
            .ok_or("no pipe")?
            .write_all(&ticket.to_bytes())?;
        ranks.push(child);
    }
    for (rank, child) in ranks.iter_mut().enumerate() {
        if !child.wait()?.success() {
            return Err(format!("rank {rank} has failed").into());
        }
    }
    Ok(())
}

/// Random numbers stand for what a rank's kernels have computed.
pub fn computed(rank: usize, step: usize, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed((step * MOST_RANKS + rank) as u64);
    (0..len).map(|_| random.f32() - 0.5).collect()
}

/// In the order of the ranks: gpuferry gives exactly these bits.
pub fn sum_of_ranks(size: usize, step: usize, len: usize) -> Vec<f32> {
    (1..size).fold(computed(0, step, len), |sum, rank| {
        let pairs = sum.iter().zip(computed(rank, step, len));
        pairs.map(|(sum, next)| sum + next).collect()
    })
}
