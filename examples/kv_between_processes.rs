//! Hands requests' KV caches from a prefill process to a decode process.
//!
//! The prefill process is this program, and it starts the other. Each request's blocks lie scattered
//! in a pool, at other places on each GPU. The decode process does not know when a request will come,
//! or how many blocks it has.

mod common;

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use gpuferry::{BlockMap, Ticket};

const BLOCKS_IN_A_POOL: usize = 16;
/// 16 tokens of 8 heads of 128 numbers of 16 bits, for the keys and values of 4 layers.
const BLOCK_LEN: usize = 16 * 8 * 128 * 2 * 4;
/// Each request's blocks in the prefill pool.
const REQUESTS: [&[usize]; 2] = [&[11, 3, 7, 14, 0], &[5, 2]];
const PREFILL: usize = 0;
const DECODE: usize = 1;

/// Random numbers stand for what the prefill's kernels have computed.
fn computed(block: usize) -> Vec<u16> {
    let mut random = fastrand::Rng::with_seed(block as u64);
    (0..BLOCK_LEN).map(|_| random.u16(..)).collect()
}

fn prefill() -> common::Outcome {
    let (ferry, gpu, _) = common::open()?;
    let ticket = ferry.ticket()?;
    // A ticket is a secret, so it goes through a pipe and not on the command line.
    let mut decoder = Command::new(std::env::current_exe()?)
        .arg("decode")
        .stdin(Stdio::piped())
        .spawn()?;
    decoder
        .stdin
        .take()
        .ok_or("no pipe")?
        .write_all(&ticket.to_bytes())?;
    let mut group = ferry.join_group(&ticket, PREFILL, 2, gpu)?;

    let pool = ferry.alloc_from(
        gpu,
        &Vec::from_iter((0..BLOCKS_IN_A_POOL).flat_map(computed)),
    )?;
    for blocks in REQUESTS {
        let mut packed = ferry.alloc(gpu, blocks.len() * BLOCK_LEN)?;
        ferry.copy_blocks(
            &pool,
            &mut packed,
            &BlockMap::new(BLOCK_LEN, blocks.iter().copied().zip(0..))?,
        )?;
        let receipt = group.send(DECODE, &packed)?;
        println!(
            "{} blocks were sent, by the {} route.",
            blocks.len(),
            receipt.route().ok_or("no route")?
        );
    }
    // An empty message says that no more will come.
    group.send(DECODE, &ferry.alloc::<u16>(gpu, 0)?)?;
    if !decoder.wait()?.success() {
        return Err("the decode process failed".into());
    }
    Ok(())
}

fn decode() -> common::Outcome {
    let (ferry, _, gpu) = common::open()?;
    let mut ticket = Vec::new();
    std::io::stdin().read_to_end(&mut ticket)?;
    let mut group = ferry.join_group(&Ticket::from_bytes(&ticket)?, DECODE, 2, gpu)?;

    let mut pool = ferry.alloc::<u16>(gpu, BLOCKS_IN_A_POOL * BLOCK_LEN)?;
    let mut free_blocks = (0..BLOCKS_IN_A_POOL).rev().step_by(2);
    let mut tables = Vec::new();
    loop {
        // This waits for as long as it takes, with no CPU, and fails if the other process dies.
        let packed = group.recv_new::<u16>(PREFILL)?;
        if packed.is_empty() {
            break;
        }
        let table: Vec<usize> = free_blocks
            .by_ref()
            .take(packed.len() / BLOCK_LEN)
            .collect();
        ferry.copy_blocks(
            &packed,
            &mut pool,
            &BlockMap::new(BLOCK_LEN, table.iter().copied().enumerate())?,
        )?;
        tables.push(table);
    }

    let found = ferry.to_vec(&pool)?;
    assert_eq!(tables.concat().len(), REQUESTS.concat().len());
    for (here, there) in tables.concat().into_iter().zip(REQUESTS.concat()) {
        assert!(found[here * BLOCK_LEN..][..BLOCK_LEN] == computed(there));
    }
    println!("Every block is right.");
    Ok(())
}

fn main() -> common::Outcome {
    if std::env::args().any(|argument| argument == "decode") {
        decode()
    } else {
        prefill()
    }
}
