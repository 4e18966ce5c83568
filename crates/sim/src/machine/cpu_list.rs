//! Lists of cores in Linux's notation, such as `0-15,32-47`.

use std::collections::BTreeSet;

use super::error::quoted;
use super::limits;

/// The cores in the order given.
pub(super) fn parse(text: &str) -> Result<Vec<u32>, String> {
    let malformed = || {
        format!(
            "{} is not a list of cores; write it like \"0-15,32-47\"",
            quoted(text)
        )
    };
    let (mut cores, mut seen) = (Vec::new(), BTreeSet::new());
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = |digits: &str| digits.trim().parse::<u32>().map_err(|_| malformed());
        let (first, last) = (number(first)?, number(last)?);
        if first > last {
            return Err(malformed());
        }
        limits::within("a core's number", last, 0..=limits::CORES - 1)?;
        if let Some(core) = (first..=last).find(|&core| !seen.insert(core)) {
            return Err(format!(
                "{} lists core {core} twice; list it once",
                quoted(text)
            ));
        }
        cores.extend(first..=last);
    }
    Ok(cores)
}

pub(super) fn format(cores: &[u32]) -> String {
    let runs = cores
        .chunk_by(|&a, &b| a.checked_add(1) == Some(b))
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    runs.collect::<Vec<_>>().join(",")
}
