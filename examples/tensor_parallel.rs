//! The communication of a tensor-parallel layer, on up to four GPUs.
//!
//! Each GPU holds a shard of the layer's weights, and its matrix products give a partial result for
//! every token. A prefill sums those by reduce-scatter, works on its own tokens, and shares them again
//! by all-gather. A decode step is short, so it is one all-reduce, replayed as a graph.

mod common;

use gpuferry::half::bf16;
use gpuferry::{Batch, Collective, Reduction};

const HIDDEN: usize = 4096;
const PROMPT_TOKENS: usize = 128;

/// Random numbers stand for what each GPU's kernels have computed. Also gives their sum.
fn partial_results(members: usize, len: usize) -> (Vec<Vec<bf16>>, Vec<bf16>) {
    let random = || {
        (0..len)
            .map(|_| bf16::from_f32(fastrand::f32() - 0.5))
            .collect()
    };
    let partials: Vec<Vec<bf16>> = (0..members).map(|_| random()).collect();
    // In member order, in f32, and rounded once: gpuferry gives exactly these bits.
    let sum =
        |index: usize| bf16::from_f32(partials.iter().map(|partial| partial[index].to_f32()).sum());
    let sums = (0..len).map(sum).collect();
    (partials, sums)
}

fn main() -> common::Outcome {
    let (ferry, ..) = common::open()?;
    let members = ferry.topology().gpus().len().min(4);

    let (partials, sums) = partial_results(members, PROMPT_TOKENS * HIDDEN);
    let mut activations = ferry.alloc_many_from(partials.iter().map(Vec::as_slice).enumerate())?;
    ferry.collective_in_place(
        &Collective::reduce_scatter(Reduction::Sum),
        &mut activations,
    )?;
    // Here each GPU would normalise its own part of the tokens.
    let receipt = ferry.collective_in_place(&Collective::all_gather(), &mut activations)?;
    for on_one_gpu in &activations {
        assert!(ferry.to_vec(on_one_gpu)? == sums);
    }
    let route = receipt.route().ok_or("nothing was copied")?;
    println!("A prefill of {PROMPT_TOKENS} tokens on {members} GPUs went by {route}.");

    let mut step = Batch::new();
    let mut keys = Vec::new();
    for gpu in 0..members {
        keys.push(step.destination(ferry.alloc::<bf16>(gpu, HIDDEN)?));
    }
    step.collective(&Collective::all_reduce(Reduction::Sum), &keys, &keys)?;
    for _ in 0..8 {
        let (partials, sums) = partial_results(members, HIDDEN);
        for (&key, partial) in keys.iter().zip(&partials) {
            ferry.upload(partial, step.get_mut(key)?)?;
        }
        ferry.replay_batch(&mut step)?;
        for &key in &keys {
            assert!(ferry.to_vec(step.get(key)?)? == sums);
        }
    }
    println!("Eight tokens are decoded. Every sum is right, to the bit.");
    Ok(())
}
