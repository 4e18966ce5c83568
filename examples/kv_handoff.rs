//! Hands a request's KV cache from a prefill GPU to a decode GPU, as one batch.
//!
//! Each layer has a pool for its keys and one for its values, on both GPUs. A request's blocks lie
//! scattered in them, at other places on each GPU.

mod common;

use gpuferry::{Batch, BlockMap};

const POOLS: usize = 2 * 40;
const BLOCKS_A_POOL: usize = 16;
/// 16 tokens of 8 heads of 128 numbers, each of 16 bits.
const BLOCK_LEN: usize = 16 * 8 * 128;

fn main() -> common::Outcome {
    let (ferry, prefill_gpu, decode_gpu) = common::open()?;
    // Random numbers stand for what the prefill's kernels have computed.
    let computed: Vec<Vec<u16>> = (0..POOLS)
        .map(|_| {
            (0..BLOCKS_A_POOL * BLOCK_LEN)
                .map(|_| fastrand::u16(..))
                .collect()
        })
        .collect();
    let prefill = ferry.alloc_many_from(computed.iter().map(|pool| (prefill_gpu, &pool[..])))?;
    let mut decode = Vec::new();
    for _ in 0..POOLS {
        decode.push(ferry.alloc::<u16>(decode_gpu, BLOCKS_A_POOL * BLOCK_LEN)?);
    }

    // The request's block tables on the two GPUs, side by side. One map serves every pool.
    let table = [(11, 2), (3, 9), (7, 4), (14, 15), (0, 6)];
    let map = BlockMap::new(BLOCK_LEN, table)?;
    let mut batch = Batch::new();
    for (from, to) in prefill.iter().zip(&mut decode) {
        let (from, to) = (batch.source(from), batch.destination(to));
        batch.copy_blocks(from, to, &map)?;
    }
    println!("{}", ferry.prepare_batch(&mut batch)?[0]);

    // The decode stream waits for the cache, and the host waits for nothing.
    let decoding = ferry.stream(decode_gpu)?;
    ferry.run_batch(&mut batch)?.order_before(&decoding)?;
    drop(batch);
    println!(
        "{} blocks in {POOLS} pools are on their way.",
        table.len() * POOLS
    );

    ferry.record(&decoding)?.wait()?;
    for (pool, computed) in decode.iter().zip(&computed) {
        let found = ferry.to_vec(pool)?;
        for (from, to) in table {
            assert!(
                found[to * BLOCK_LEN..][..BLOCK_LEN] == computed[from * BLOCK_LEN..][..BLOCK_LEN]
            );
        }
    }
    println!("Every block is right.");
    Ok(())
}
