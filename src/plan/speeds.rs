//! Speeds.
pub(crate) fn assumed_generation(_: &crate::Gpu) -> u32 {
    4
}
