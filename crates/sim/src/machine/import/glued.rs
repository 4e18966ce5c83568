//! Separates cells of a matrix that ran together when its tabs were lost.

use std::collections::BTreeSet;

use regex::Captures;

use super::pattern::pattern;

/// Puts spaces into words such as `GPU1NV4`, `NODESYS`, `SYS0-47` and `0N/A`. The text is in upper case.
pub(super) fn separate(text: &str) -> String {
    let nvlink_cell = pattern!(r"(?-u)\bNV[0-9]{1,2}\b");
    let whole_cells: BTreeSet<&str> = nvlink_cell
        .find_iter(text)
        .map(|cell| cell.as_str())
        .collect();
    let glued = pattern!(
        r"(?x-u) \b
          ( (?:GPU|NIC)[0-9]+ | MLX[0-9]_[0-9]+ )?
          ( (?: PIX | PXB | PHB | NODE | SYS | SOC | X | NV[0-9]+ )+ )
          ( [0-9]*[-,][0-9][-,0-9]* )?
          ( (?:N/A)* ) \b"
    );
    let link = pattern!(r"PIX|PXB|PHB|NODE|SYS|SOC|X|NV[0-9]+");
    let text = glued.replace_all(text, |found: &Captures| {
        let part = |group| found.get(group).map_or("", |part| part.as_str());
        let mut cells = vec![part(1)];
        cells.extend(link.find_iter(part(2)).map(|cell| cell.as_str()));
        let mut cores = part(3).to_owned();
        if cores.starts_with(['-', ',']) {
            // The last link is an NV# that has taken the first core's digits.
            let joined = format!("{}{cores}", cells.pop().unwrap_or_default());
            cores = split_nvlinks_from_cores(&joined, &whole_cells).unwrap_or(joined);
        }
        cells.extend([cores.as_str(), part(4)]);
        cells.retain(|cell| !cell.is_empty());
        cells.join(" ")
    });
    text.replace("N/A", " N/A ")
}

/// `NV120-31` is `NV1 20-31` or `NV12 0-31`. The matrix is symmetric, so the right one occurs elsewhere.
fn split_nvlinks_from_cores(word: &str, whole_cells: &BTreeSet<&str>) -> Option<String> {
    for length in [4, 3] {
        let (cell, cores) = word.split_at_checked(length)?;
        let first_range = cores.split(',').next()?;
        if whole_cells.contains(cell) && is_range(first_range) {
            return Some(format!("{cell} {cores}"));
        }
    }
    None
}

fn is_range(text: &str) -> bool {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    matches!((first.parse::<u32>(), last.parse::<u32>()), (Ok(first), Ok(last)) if first <= last)
}
