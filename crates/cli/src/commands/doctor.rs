//! `gpuferry doctor`.

use gpuferry::diagnostics::{self, Finding, Severity};
use serde_json::json;

use crate::failure::Failure;
use crate::session::{Session, show_progress};

pub fn run(session: &Session) -> Result<(), Failure> {
    let findings = session.quietly(|| diagnostics::doctor(&session.builder(), show_progress()))?;
    let mut objects = Vec::new();
    let mut lines = Vec::new();
    for Finding {
        severity, message, ..
    } in &findings
    {
        objects.push(json!({ "severity": severity.to_string(), "message": message }));
        lines.push(format!("{severity}: {message}"));
    }
    session.report(json!({ "findings": objects }), lines.join("\n"))?;
    Failure::unless(
        findings
            .iter()
            .all(|finding| finding.severity != Severity::Error),
        "a link or a GPU is broken",
    )
}
