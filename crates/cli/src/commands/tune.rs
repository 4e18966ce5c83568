//! `gpuferry tune`.

use std::path::PathBuf;

use gpuferry::diagnostics;
use serde_json::json;

use crate::arguments;
use crate::failure::Failure;
use crate::files::{check_writable, write_file};
use crate::session::{Session, show_progress};

const LONG_COPY: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the profile
    #[arg(long, value_name = "FILE")]
    save: PathBuf,
    /// The GPUs to measure between: all, or a list such as 0,7
    #[arg(long, value_name = "GPUS", default_value = "all")]
    gpus: String,
    /// The other GPUs that may carry traffic, as the profile's users will give it
    #[arg(long, value_name = "GPUS", default_value = "none")]
    via: String,
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    check_writable(&args.save)?;
    let topology = session.builder().build()?.topology().clone();
    let (gpus, via) = (
        arguments::gpus(&topology, &args.gpus)?,
        arguments::gpus(&topology, &args.via)?,
    );
    if gpus.is_empty() {
        return Err(Failure::usage(
            "there is nothing to measure; give --gpus at least one GPU",
        ));
    }
    let profile = diagnostics::tune(&session.builder(), &gpus, &via, show_progress())?;
    write_file(&args.save, profile.to_json())?;

    // What a long copy between each pair now takes.
    let tuned = session.builder().profile(profile).build()?.with_via(via)?;
    let saved = args.save.display();
    let mut text =
        format!("Measured the routes of GPUs {gpus:?}, and wrote {saved}. Use it with --profile.");
    let mut pairs = Vec::new();
    for &src in &gpus {
        for &dst in gpus.iter().filter(|&&dst| dst != src) {
            let Ok(plan) = tuned.plan(src, dst, LONG_COPY) else {
                continue;
            };
            for warning in plan.warnings() {
                text += &format!("\nFrom GPU {src} to GPU {dst}, {warning}.");
            }
            pairs.push(json!({ "src": src, "dst": dst, "route": plan.route().name(), "warnings": plan.warnings() }));
        }
    }
    session.report(
        json!({ "saved": saved.to_string(), "gpus": gpus, "pairs": pairs }),
        text,
    )
}
