//! Moves data between GPUs.
