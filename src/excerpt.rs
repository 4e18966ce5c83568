//! Shortens input that a message repeats, so that no message grows with its input.

/// Room for a UUID or a list of cores, and little enough to read.
const MOST_CHARS: usize = 80;

/// `text`, or its start followed by `...`.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(MOST_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
