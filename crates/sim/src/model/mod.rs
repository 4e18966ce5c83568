//! The machine under the driver: its memory, its links, its clock and its race checker.

pub(crate) mod costs;
pub(crate) mod exported;
pub(crate) mod fabric;
pub(crate) mod hazard;
pub(crate) mod memory;
pub(crate) mod pages;
pub(crate) mod scales;
pub(crate) mod scheduler;
pub(crate) mod sharing;
pub(crate) mod write_cache;
