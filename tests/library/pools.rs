//! Blocks that move within one buffer.

use gpuferry::sim::Schedule;
use gpuferry::{BlockMap, Error};

use crate::support::*;

#[test]
fn compacting_a_pool_moves_its_blocks_and_nothing_else() {
    for (block, count) in [(7, 4), (4 * KIB, 600), (300 * KIB + 1, 6)] {
        let rig = Rig::with(GEFORCE, Schedule::Late, small(), []);
        let mut expected = random(block * count);
        let mut pool = rig.alloc_from(3, &expected).unwrap();
        // The second map reads what the first wrote, and overwrites what it read.
        for parity in [0, 1] {
            let moves: Vec<_> = (parity..count)
                .step_by(2)
                .map(|from| (from, (from + 3) % count))
                .collect();
            let map = BlockMap::new(block, moves.clone()).unwrap();
            rig.copy_blocks_within(&mut pool, &map).unwrap();
            for (from, to) in moves {
                expected.copy_within(from * block..(from + 1) * block, to * block);
            }
        }
        assert!(rig.to_vec(&pool).unwrap() == expected);
    }
}

#[test]
fn a_map_that_reads_a_block_it_writes_is_refused_and_moves_nothing() {
    let rig = Rig::new(GEFORCE);
    let bytes = random(4 * KIB);
    let mut pool = rig.alloc_from(0, &bytes).unwrap();
    for moves in [vec![(0, 1), (1, 0)], vec![(3, 0), (2, 3)], vec![(2, 2)]] {
        let outcome = rig.copy_blocks_within(&mut pool, &BlockMap::new(KIB, moves).unwrap());
        assert!(matches!(outcome, Err(Error::Overlap { .. })), "{outcome:?}");
    }
    let outcome = rig.copy_blocks_within(&mut pool, &BlockMap::new(KIB, [(0, 4)]).unwrap());
    assert!(
        matches!(outcome, Err(Error::OutOfRange { .. })),
        "{outcome:?}"
    );
    assert!(rig.to_vec(&pool).unwrap() == bytes);
}
