//! What the environment sets, and the log.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gpuferry::nccl::Handover;
use gpuferry::{Ferry, Route};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::failure::{Failure, Result};

/// NCCL has no deadline, and programs rely on that: one rank may prepare data for hours while the others wait.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Whether a communicator has had wrong bytes. Later ones then use no peer link, and stay away from NVIDIA's library, which would.
pub static DISTRUSTS_PEER_LINKS: AtomicBool = AtomicBool::new(false);

/// `None` if the variable is unset or empty.
fn read<T>(name: &str, wanted: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => (parse(text).map(Some))
            .ok_or_else(|| Failure::usage(format!("{name} is {text:?}; set it to {wanted}"))),
    }
}

pub fn timeout() -> Result<Duration> {
    let parse = |text: &str| {
        let timeout = Duration::try_from_secs_f64(text.parse().ok()?).ok()?;
        (!timeout.is_zero()).then_some(timeout)
    };
    let set = read(
        "GPUFERRY_NCCL_TIMEOUT",
        "a positive number of seconds",
        parse,
    )?;
    Ok(set.unwrap_or(DEFAULT_TIMEOUT))
}

pub fn handover() -> Result<Handover> {
    let parse = |text: &str| match text {
        "needed" => Some(Handover::IfNeeded),
        "faster" => Some(Handover::IfFaster),
        _ => None,
    };
    let set = read("GPUFERRY_NCCL_HANDOVER", "`needed` or `faster`", parse)?;
    Ok(match DISTRUSTS_PEER_LINKS.load(Ordering::Relaxed) {
        true => Handover::IfNeeded,
        false => set.unwrap_or(Handover::IfFaster),
    })
}

/// An instance for one communicator, which then shares no pinned limit and no failure with another.
pub fn new_ferry() -> Result<Ferry> {
    // Ranks that need NCCL are handed over whole, so a group would start it for nothing.
    let mut builder = Ferry::builder().disable(Route::Nccl);
    if DISTRUSTS_PEER_LINKS.load(Ordering::Relaxed) {
        builder = builder.disable(Route::Direct);
    }
    Ok(builder.timeout(timeout()?).build()?)
}

/// By default the log has this crate's line for each communicator, and every warning.
pub fn start_logging() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let wanted = "off, error, warn, info or debug";
        let level = read("GPUFERRY_NCCL_LOG", wanted, |text| {
            text.parse::<LevelFilter>().ok()
        });
        let filter = match level {
            Ok(Some(level)) => Targets::new().with_default(level),
            _ => Targets::new()
                .with_default(LevelFilter::WARN)
                .with_target(env!("CARGO_CRATE_NAME"), LevelFilter::INFO),
        };
        let lines = tracing_subscriber::fmt::layer()
            .with_ansi(false)
            .with_target(false)
            .with_timer(Prefix)
            .with_writer(std::io::stderr)
            .log_internal_errors(false);
        _ = (tracing_subscriber::registry().with(lines).with(filter)).try_init();
        if let Some(message) = level.err().and_then(|failure| failure.message) {
            tracing::warn!("{message}");
        }
    });
}

/// Begins each line with our name in place of the time, since the log is mixed with the program's own.
struct Prefix;

impl tracing_subscriber::fmt::time::FormatTime for Prefix {
    fn format_time(&self, line: &mut tracing_subscriber::fmt::format::Writer) -> std::fmt::Result {
        line.write_str("gpuferry:")
    }
}
