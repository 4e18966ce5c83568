//! Owns all that queued work touches until that work has passed: memory, the uses of it that are in
//! flight, the rings that copies pass through, and memory that has been dropped.

mod allocation;
mod allocator;
mod between_processes;
mod block_cache;
mod captured_calls;
mod charge;
mod deferred_frees;
mod graph_rings;
mod graph_uses;
mod graphs;
mod half_written;
mod launch_review;
mod ledgers;
mod pages;
mod pinning;
mod registering;
mod reserving;
mod rings;
mod runtime;
mod uses;
mod watch_list;
mod watching;

pub(crate) use allocation::Allocation;
pub(crate) use block_cache::ALIGNMENT;
pub(crate) use captured_calls::{Captured, CapturedCalls, CapturedUse};
pub(crate) use charge::Charge;
pub(crate) use graph_rings::{GraphRing, GraphRingList, GraphRings, Sharers};
pub(crate) use half_written::Footprints;
pub(crate) use ledgers::{Ledger, LedgerPool, MemberGpus};
pub(crate) use reserving::Reserved;
pub(crate) use rings::{Ring, RingPool, RingPurpose};
pub(crate) use runtime::Runtime;
pub(crate) use uses::{Access, Fences};
