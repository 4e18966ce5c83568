//! Sizes as the machine file spells them.

/// In the largest unit that loses nothing.
pub(super) fn exact_size(bytes: u64) -> String {
    match bytes.trailing_zeros() {
        30.. => format!("{}GiB", bytes >> 30),
        20.. => format!("{}MiB", bytes >> 20),
        _ => format!("{bytes}B"),
    }
}
