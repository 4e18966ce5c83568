//! Binds a program's numbers to real streams, rings and buffers, and queues its steps.

mod bind;
mod buffers;
mod capture;
mod channels;
mod checksums;
mod chunk;
mod collective_buffers;
mod cpu_copy;
mod cpu_pool;
mod cpu_reduce;
mod cursor;
mod driver_calls;
mod half_written;
mod job;
mod kernels;
mod moves;
mod ordering;
mod pipeline;
mod rank_run;
mod scattered;
mod together;

pub(crate) use bind::{Executable, Executor, MOST_JOBS_AT_ONCE};
pub(crate) use buffers::Buffers;
pub(crate) use capture::{CapturedStreams, Recording};
pub(crate) use channels::{BoundRing, Channels};
pub(crate) use checksums::Suspects;
pub(crate) use collective_buffers::{Extent, Operands, longest};
pub(crate) use cpu_reduce::CpuThreads;
pub(crate) use cursor::Cursor;
pub(crate) use job::{Job, TraceEvent, Tracer, Window};
pub(crate) use kernels::{
    AllRanks, BoundCall, KernelCall, KernelProbe, KernelRank, KernelTask, ProbeStreams, RankMemory,
    StatusMemory,
};
pub(crate) use moves::{Move, Moves};
pub(crate) use rank_run::{Counters, RankBinding, RankRun};
