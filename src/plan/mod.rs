//! Plans.
pub(crate) mod speeds;
