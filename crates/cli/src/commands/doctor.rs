//! `gpuferry doctor`.

use gpuferry::diagnostics::{self, Severity};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::session::{Session, show_progress};

pub fn run(session: &Session) -> Result<(), Failure> {
    let findings = session.quietly(|| diagnostics::doctor(&session.builder(), show_progress()))?;
    let json: Value = findings.iter().map(|finding| json!({ "severity": finding.severity.to_string(), "message": finding.message })).collect();
    let text: Vec<String> = findings
        .iter()
        .map(|finding| format!("{}: {}", finding.severity, finding.message))
        .collect();
    session.report(json!({ "findings": json }), text.join("\n"))?;
    Failure::unless(
        findings.iter().all(|finding| finding.severity != Severity::Error),
        "a link or a GPU is broken",
    )
}
