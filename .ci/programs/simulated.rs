//! A dependent crate's copy across the sockets of a simulated machine.

use gpuferry::sim::{Machine, Simulator};
use gpuferry::{Ferry, Route};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
    let numbers: Vec<u32> = (0..4 << 20).collect();
    let (mut src, mut dst) = (
        ferry.alloc(7, numbers.len())?,
        ferry.alloc(0, numbers.len())?,
    );
    ferry.upload(&numbers, &mut src)?;
    let receipt = ferry.copy(&src, &mut dst)?;
    assert_eq!(receipt.route(), Some(Route::Staged));
    assert!(ferry.to_vec(&dst)? == numbers);
    println!("The library copied from GPU 7 to GPU 0, and every number is right.");
    Ok(())
}
