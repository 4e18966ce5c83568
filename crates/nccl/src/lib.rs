//! `libgpuferry_nccl.so`: NCCL's C API, answered by gpuferry's groups. Its manual is `docs/nccl.md`.
//!
//! A communicator is a [`gpuferry::Group`] with a [`gpuferry::Ferry`] of its own, or else one of NVIDIA's. Each collective, send and
//! receive becomes a [`gpuferry::RawCall`]. This crate only translates arguments and errors, and keeps the calls of an open group.

#![allow(non_snake_case, reason = "the functions have NCCL's names")]

mod calls;
mod communicator;
mod config;
mod cuda;
mod data_type;
mod ending;
mod export;
mod failure;
mod forming;
mod grouping;
mod memory;
mod nvidia;
mod queries;
mod reductions;
mod refused;
mod settings;

/// By this, gpuferry's own `nccl` route tells this library from NVIDIA's.
#[unsafe(no_mangle)]
extern "C" fn gpuferry_answers_as_nccl() {}
