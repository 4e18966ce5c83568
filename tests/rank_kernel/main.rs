//! Runs the rank kernel's own source on the CPU, with several ranks against each other.
//!
//! `harness.c` runs a block, `bus` stands between that block and memory, and `machine` launches blocks as threads.
//! `program` and `all_reduce` write the kernel's argument. The other modules are the tests.

#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../../src/driver/rank_program.rs"]
mod rank_program;
#[path = "../support/mod.rs"]
mod support;

mod all_reduce;
mod bus;
mod harness;
mod machine;
mod memory;
mod program;

mod failures;
mod results;
mod weak_memory;
