//! What `doctor` reports.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

/// How much a [`Finding`] matters. It prints in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// Worth knowing.
    Info,
    /// It works, but is slower or riskier than it need be.
    Warning,
    /// A link or a GPU is broken.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Something that [`doctor`](super::doctor()) noticed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What it is, and what to do.
    pub message: String,
}

/// Collects findings, and merges those that differ only in their subject.
#[derive(Default)]
pub(super) struct Findings(BTreeMap<(Reverse<Severity>, String), Vec<String>>);

impl Findings {
    /// The first `{}` in `text` becomes the list of subjects.
    pub fn add(&mut self, severity: Severity, subject: impl ToString, text: impl Into<String>) {
        self.0
            .entry((Reverse(severity), text.into()))
            .or_default()
            .push(subject.to_string());
    }

    pub fn has_error(&self) -> bool {
        self.0
            .keys()
            .any(|(Reverse(severity), _)| *severity == Severity::Error)
    }

    /// The worst first.
    pub fn into_sorted(self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for ((Reverse(severity), text), subjects) in self.0 {
            let message = text.replacen("{}", &subjects.join(", "), 1);
            findings.push(Finding { severity, message });
        }
        findings
    }
}
