//! One file for each command.

pub mod bench;
pub mod collective;
pub mod copy;
mod copy_processes;
pub mod doctor;
pub mod nccl;
pub mod place;
pub mod plan;
pub mod run;
pub mod selftest;
pub mod standin;
pub mod topo;
pub mod tune;
