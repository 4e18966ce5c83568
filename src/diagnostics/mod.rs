//! Checking and measuring a machine. The `gpuferry` command is built on this.

mod checksum_kernel;
mod collective_trial;
mod copy_trial;
mod doctor;
mod group_timer;
mod host_memory;
mod laps;
mod numbers;
mod reduce_kernel;
mod selftest;
mod timeline;
mod tune;

pub use checksum_kernel::time_checksum_kernel;
pub use collective_trial::{CollectiveMeasurement, CollectiveTrial, RankMeasurement};
pub use copy_trial::{Baseline, Measurement, Trial};
pub use doctor::{Finding, Severity, doctor};
pub use group_timer::GroupTimer;
pub use reduce_kernel::time_reduce_kernel;
pub use selftest::{Check, Outcome, selftest};
pub use timeline::TimelineSpan;
pub use tune::tune;

/// The library's version, target and build profile, for reports.
pub const BUILD: &str = env!("GPUFERRY_BUILD");
