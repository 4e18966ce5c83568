//! Two GPUs on different sockets swap buffers, in both directions at once, from one thread.

mod common;

use gpuferry::diagnostics::Trial;

const LEN: u32 = 16 << 20;

fn main() -> common::Outcome {
    let (ferry, a, b) = common::open()?;
    let (evens, odds): (Vec<u32>, Vec<u32>) =
        (0..LEN).map(|index| (2 * index, 2 * index + 1)).unzip();
    let buffer = |gpu| ferry.alloc::<u32>(gpu, LEN as usize);
    let (mut from_a, mut from_b, mut at_a, mut at_b) =
        (buffer(a)?, buffer(b)?, buffer(a)?, buffer(b)?);
    ferry.upload(&evens, &mut from_a)?;
    ferry.upload(&odds, &mut from_b)?;

    // Each call returns once its work is queued, and the two share no buffer, so they overlap.
    let there = ferry.copy(&from_a, &mut at_b)?;
    let back = ferry.copy(&from_b, &mut at_a)?;
    there.wait()?;
    back.wait()?;
    assert!(ferry.to_vec(&at_b)? == evens && ferry.to_vec(&at_a)? == odds);
    println!(
        "GPUs {a} and {b} swapped {LEN} numbers each way, by {:?}.",
        there.route().expect("it was not empty")
    );

    let one_way = Trial::new(a, b, size_of_val(&evens[..]));
    println!(
        "One way: {:.1} GB/s. Both ways: {:.1} GB/s.",
        one_way.run(&ferry)?.gbs(),
        one_way.alongside(b, a).run(&ferry)?.gbs()
    );
    Ok(())
}
