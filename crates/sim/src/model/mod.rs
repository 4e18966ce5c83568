//! The machine under the driver: its memory, its links, its clock and its race checker.

pub(crate) mod costs;
pub(crate) mod fabric;
pub(crate) mod hazard;
pub(crate) mod memory;
pub(crate) mod pages;
pub(crate) mod scheduler;
