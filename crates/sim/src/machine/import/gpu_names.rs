//! Finds the names of GPUs in the text around a matrix.

use std::collections::BTreeMap;

use super::pattern::pattern;
use crate::machine::{catalog, limits};

/// Longer than any name that a driver prints.
const NAME_BYTES: usize = 64;
/// A text that names GPUs more often than this says nothing new after it.
const MOST_MENTIONS: usize = 4096;

/// One GPU's line of a listing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Listed<'a> {
    pub name: &'a str,
    pub memory_bytes: Option<u64>,
}

impl Listed<'_> {
    /// `nvidia-smi`'s table cuts long names, as in `NVIDIA GeForce ...`.
    pub fn is_cut(&self) -> bool {
        self.name.ends_with("...")
    }
}

/// The GPUs that a listing names, by their number in `nvidia-smi`. The first whole name for each wins.
///
/// It reads `nvidia-smi`'s table, `-L` and CSV, and the `GPU 0:` and `GPU 0,1:` of bug reports.
/// A listing with no such numbers counts if it has one line for each of `numbers`.
pub(super) fn listed<'a>(text: &'a str, numbers: &[u32]) -> BTreeMap<u32, Listed<'a>> {
    let label = pattern!(
        r"(?m-u)(?:\b|\\n)GPU ?([0-9]{1,4}(?:, ?[0-9]{1,4}){0,255}) ?:[ \t]*|\| +([0-9]{1,4}) +|^[ \t>]*([0-9]{1,4}), *"
    );
    // Under this heading of PyTorch's bug reports, a name counts whatever its brand.
    let report = pattern!(r"(?-u)GPU models and configuration *:(?:[ \t\n>]*GPU [0-9]+: [ -~]*)+");
    let report = report.find(text).map_or(0..0, |found| found.range());
    let mut listed = BTreeMap::new();
    let mut lines = 0;
    for found in label.captures_iter(text) {
        let Some(indices) = found.iter().skip(1).flatten().next() else {
            continue;
        };
        let at = found.get_match().end();
        let Some(entry) = entry_at(&text[at..], report.contains(&at)) else {
            continue;
        };
        for index in indices
            .as_str()
            .split(',')
            .filter_map(|index| index.trim().parse().ok())
        {
            let first = listed.entry(index).or_insert(entry);
            if first.is_cut() {
                first.name = entry.name;
            }
        }
        lines += 1;
        if lines == MOST_MENTIONS {
            break;
        }
    }
    if !listed.is_empty() {
        return listed;
    }

    // CUDA's samples print "Device 0:", and `--query-gpu=name` prints the bare names.
    let start =
        pattern!(r#"(?m-u)^[ \t>]*(?:Device:? [0-9]{1,4}[:,] "?)?(NVIDIA|GeForce|Tesla|Quadro) "#);
    let brands = start
        .captures_iter(text)
        .take(MOST_MENTIONS)
        .filter_map(|found| found.get(1));
    let entries: Vec<Listed> = brands
        .filter_map(|brand| entry_at(&text[brand.start()..], false))
        .filter(|entry| catalog::by_prefix(entry.name).is_some_and(|found| found.is_exact))
        .collect();
    if entries.len() == numbers.len() {
        listed.extend(numbers.iter().copied().zip(entries));
    }
    listed
}

/// Every name in the text that starts with a brand. Without a brand, a host called `a100` would count.
pub(super) fn mentioned(text: &str) -> Vec<&str> {
    let brand = pattern!(r"(?i-u)\b(?:(?:(?:nvidia|tesla|geforce|quadro) +)+(?:[rg]tx)?|[rg]tx)");
    let names = brand
        .find_iter(text)
        .take(MOST_MENTIONS)
        .map(|found| name_at(&text[found.start()..]));
    names.filter(|name| is_gpu_name(name)).collect()
}

fn entry_at(text: &str, any_brand: bool) -> Option<Listed<'_>> {
    let name = name_at(text);
    let has_brand =
        pattern!(r"^(?:NVIDIA|GeForce|Tesla|Quadro|GRID|TITAN|AMD|Radeon|Intel) ").is_match(name);
    if name.is_empty() || !(any_brand || has_brand || catalog::by_prefix(name).is_some()) {
        return None;
    }
    // In CSV the total follows the name. In the table it is on the next line, after the used part.
    let total = pattern!(
        r"^(?:, *([0-9]{4,7}) MiB[ \t]*(?:\n|$)|[^\n]{0,100}\n[^\n]{0,80}[0-9]MiB / +([0-9]{4,7})MiB)"
    );
    let mib = total
        .captures(&text[name.len()..])
        .and_then(|found| found.get(1).or(found.get(2)));
    let memory_bytes = mib
        .and_then(|mib| mib.as_str().parse::<u64>().ok())
        .map(|mib| mib << 20);
    Some(Listed {
        name,
        memory_bytes: memory_bytes.filter(|it| limits::MEMORY_BYTES.contains(it)),
    })
}

/// The name at the start of `text`, up to the next column, or the next entry on a joined line.
fn name_at(text: &str) -> &str {
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b" -.".contains(byte);
    let name = &text[..text.bytes().take(NAME_BYTES).take_while(is_in_name).count()];
    let end = pattern!(r"(?i-u)  | GPU ?[0-9]| (?:on|off|nvidia)\b|\b\.(?: |$)").find(name);
    name[..end.map_or(name.len(), |end| end.start())].trim_end()
}

/// Whether it is a known model, or has the form of one, such as `K80` or `RTX 6090`.
fn is_gpu_name(name: &str) -> bool {
    let form =
        pattern!(r"^(?:[a-z]{1,2}[0-9]{2,4}[a-z]?|[rg]tx ?(?:pro )?[a-z]?[0-9]{3,4})(?: |$)");
    catalog::by_prefix(name).is_some() || form.is_match(&catalog::words(name).join(" "))
}
