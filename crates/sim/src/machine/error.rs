//! Errors in a description, and safe quoting of the input in them.

use std::sync::Arc;

use super::presets;

/// Why a machine's description was refused.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MachineError {
    /// No preset has this name.
    #[error("there is no preset called {name}; the presets are {all}", name = quoted_name(.0), all = presets::names().collect::<Vec<_>>().join(", "))]
    UnknownPreset(String),
    /// A hint is not one of the choices, which the message lists.
    #[error("{0}")]
    InvalidHint(String),
    /// The text does not describe a machine that can be simulated.
    #[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
    #[non_exhaustive]
    Invalid {
        /// The line at fault, counted from 1, if one is.
        line: Option<usize>,
        /// The cause and the remedy.
        problem: String,
    },
    /// The reader failed.
    #[error("cannot read the machine's description: {0}")]
    Unreadable(Arc<std::io::Error>),
}

impl MachineError {
    pub(super) fn invalid(problem: impl Into<String>) -> Self {
        Self::Invalid {
            line: None,
            problem: problem.into(),
        }
    }

    pub(super) fn at_line(line: usize, problem: impl Into<String>) -> Self {
        Self::Invalid {
            line: Some(line),
            problem: problem.into(),
        }
    }

    pub(super) fn at_offset(text: &str, offset: usize, problem: impl Into<String>) -> Self {
        let breaks = text
            .bytes()
            .take(offset)
            .filter(|&byte| byte == b'\n')
            .count();
        Self::at_line(breaks + 1, problem)
    }
}

/// A piece of the input in quotes, short and safe to print on a terminal.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", clipped(text, 40))
}

/// The command tries every path as a preset's name, so this leaves room for a path.
fn quoted_name(name: &str) -> String {
    format!("{:?}", clipped(name, 200))
}

/// A parser's message, which may repeat any amount of the input, made safe in the same way.
pub(super) fn printable(message: &str) -> String {
    clipped(message, 400).replace(char::is_control, " ")
}

fn clipped(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
