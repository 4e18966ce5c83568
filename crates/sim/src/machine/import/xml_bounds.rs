//! Finds NCCL's `<system>` element in a paste, and refuses what would overwhelm the XML parser.

use std::ops::Range;

use super::pattern::pattern;
use crate::machine::error::MachineError;
use crate::machine::limits;

// The parser's time grows with the square of a tag's attributes, and of the namespaces in scope.
const TAG_BYTES: usize = 4096;
const NAMESPACES: usize = 16;

/// Where the first `<system>` element is, and whether another follows it.
pub(super) fn system_element(text: &str) -> Result<(Range<usize>, bool), MachineError> {
    let markup = pattern!(
        r#"(?xs) <!--.*?(?:-->|\z) | <!\[CDATA\[.*?(?:\]\]>|\z) | <\?.*?(?:\?>|\z) | <![A-Z]+
        | <(?:[^<>"']|"[^"<]*"|'[^'<]*')*>"#
    );
    let opens_system = |tag: &str| pattern!(r"^<system[\s/>]").is_match(tag);
    let mut tags = markup.find_iter(text);
    let (mut start, mut depth, mut namespaces) = (None, 0, 0);
    while let Some(found) = tags.next() {
        let tag = found.as_str();
        let refuse = |problem: &str| Err(MachineError::at_offset(text, found.start(), problem));
        if tag.starts_with("<!ENTITY") {
            return refuse("XML entities are not read, and NCCL writes none; remove the DTD");
        }
        if start.is_none() && opens_system(tag) {
            start = Some(found.start());
        }
        let Some(start) = start else { continue };
        if tag.starts_with("<!") || tag.starts_with("<?") {
            continue;
        }
        namespaces += tag.matches("xmlns").count();
        if tag.len() > TAG_BYTES || namespaces > NAMESPACES {
            return refuse(&format!(
                "the XML is past the limit of {TAG_BYTES} bytes a tag or {NAMESPACES} namespaces; give the file as NCCL wrote it"
            ));
        }
        if tag.starts_with("</") {
            depth -= 1;
        } else if depth == limits::DEPTH {
            return refuse(&format!(
                "the XML is nested deeper than the limit of {} levels; give the file as NCCL wrote it",
                limits::DEPTH
            ));
        } else if !tag.ends_with("/>") {
            depth += 1;
        }
        if depth == 0 {
            return Ok((
                start..found.end(),
                tags.any(|tag| opens_system(tag.as_str())),
            ));
        }
    }
    match start {
        // The element is never closed. The parser gives the better error for that.
        Some(start) => Ok((start..text.len(), false)),
        None => Err(MachineError::invalid(
            "this XML has no <system> element, so it is not an NCCL topology; give the whole file that NCCL_TOPO_DUMP_FILE writes",
        )),
    }
}
