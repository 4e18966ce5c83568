//! Finds the matrices of `nvidia-smi topo -m` among the lines of a paste, and checks them.

use super::affinity::{self, Affinity};
use super::paste::{Line, gpu_number, is_affinity, is_device, is_link};
use crate::machine::error::{MachineError, quoted};
use crate::machine::wiring::Level;
use crate::machine::{level_names, limits};

const PASTE_AGAIN: &str = "paste the whole output of `nvidia-smi topo -m` again";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cell {
    Itself,
    NvLinks(u32),
    Pcie(Level),
}

/// What a matrix says of one GPU.
pub(super) struct Row {
    /// The 3 of `GPU3`.
    pub number: u32,
    /// Symmetric, with [`Cell::Itself`] on the diagonal only.
    pub to_gpus: Vec<Cell>,
    pub to_nics: Vec<Cell>,
    pub affinity: Affinity,
}

impl Row {
    pub fn nvlinks(&self) -> impl Iterator<Item = u32> + '_ {
        self.to_gpus.iter().map(|cell| {
            if let Cell::NvLinks(count) = cell {
                *count
            } else {
                0
            }
        })
    }
}

/// A header, and the lines from there to the next header.
pub(super) struct Block<'a> {
    pub line: usize,
    header: Header,
    body: &'a [Line],
}

struct Header {
    gpus: Vec<u32>,
    nics: usize,
    /// How many of `CPU Affinity`, `NUMA Affinity` and `GPU NUMA ID` follow the devices.
    affinities: usize,
    /// The line ends among the devices, so it may have lost some.
    ends_in_devices: bool,
}

/// The columns of a matrix after its GPUs.
#[derive(Clone, Copy)]
struct Columns {
    nics: usize,
    affinities: usize,
}

/// The link matrices, leaving out those of `topo -p2p` and prose that lists GPUs.
pub(super) fn find(lines: &[Line]) -> Vec<Block<'_>> {
    let mut blocks = Vec::new();
    let (mut end, mut first_row) = (lines.len(), None);
    for (at, line) in lines.iter().enumerate().rev() {
        if line.is_gpu_row() {
            first_row = Some(line);
            continue;
        }
        let Some(header) = Header::of(line) else {
            continue;
        };
        if header.affinities == 0 && first_row.is_none() {
            continue;
        }
        let (body, first_row) = (&lines[at + 1..end], first_row.take());
        end = at;
        let is_status = |word: &&str| ["OK", "NS", "CNS", "GNS", "TNS", "DR", "U"].contains(word);
        if header.affinities > 0 || !first_row.is_some_and(|row| row.words().iter().any(is_status))
        {
            blocks.push(Block {
                line: line.number,
                header,
                body,
            });
        }
    }
    blocks.reverse();
    blocks
}

impl Header {
    fn of(line: &Line) -> Option<Self> {
        if !line.text.contains("GPU") {
            return None;
        }
        // A log's prefix or a prompt may hold a host called gpu1, so the longest rising run wins.
        let words = line.words();
        let rising =
            |a: &&str, b: &&str| gpu_number(a).zip(gpu_number(b)).is_some_and(|(a, b)| a < b);
        let (mut gpus, mut rest, mut seen) = (Vec::new(), &words[..], 0);
        for run in words.chunk_by(rising) {
            seen += run.len();
            if run.len() >= gpus.len() && gpu_number(run[0]).is_some() {
                gpus = run.iter().filter_map(|word| gpu_number(word)).collect();
                rest = &words[seen..];
            }
        }
        let heading = |name: [&str; 2]| rest.windows(2).position(|pair| pair == name);
        let affinities = [["CPU", "AFFINITY"], ["NUMA", "AFFINITY"], ["NUMA", "ID"]].map(heading);
        // A narrow terminal cuts the line anywhere, even within a word.
        let devices = rest.iter().take_while(|word| is_device(word)).count();
        let remainder = rest[devices..].concat();
        let names_cpu = remainder.starts_with("CPU");
        let is_cut = names_cpu
            || ["CPU", "NIC", "MLX"]
                .iter()
                .any(|word| word.starts_with(&remainder));
        let header = Self {
            gpus,
            nics: affinities[0].unwrap_or(devices),
            affinities: affinities.iter().flatten().count(),
            ends_in_devices: is_cut && !remainder.starts_with('C'),
        };
        let plausible = match header.affinities {
            0 if !names_cpu => header.gpus.len() > 1 && is_cut,
            _ => !header.gpus.is_empty(),
        };
        plausible.then_some(header)
    }
}

impl Block<'_> {
    pub fn rows(&self) -> Result<Vec<Row>, MachineError> {
        limits::check_gpu_count(self.header.gpus.len())
            .map_err(|problem| MachineError::at_line(self.line, problem))?;
        let lines = self.row_lines()?;
        let columns = self.columns(&lines);
        let mut rows: Vec<Row> = Vec::new();
        for (index, line) in lines.iter().enumerate() {
            let refuse = |cause: String| refusal(line.number, &cause);
            let row = self.row(index, line, columns).map_err(refuse)?;
            self.check_agreement(&row, &rows, &lines).map_err(refuse)?;
            rows.push(row);
        }
        if rows
            .last()
            .is_some_and(|row| row.affinity.split_cell.is_none())
        {
            self.check_last_row_is_whole(&lines)?;
        }
        Ok(rows)
    }

    /// The header's columns, and any more that the rows have because the header was cut short.
    fn columns(&self, lines: &[&Line]) -> Columns {
        let mut columns = Columns {
            nics: self.header.nics,
            affinities: self.header.affinities,
        };
        for line in lines {
            let words = line.words();
            let links = words[1..].iter().take_while(|word| is_link(word)).count();
            let cells = words[1 + links..]
                .iter()
                .take_while(|word| is_affinity(word))
                .count();
            columns.affinities = columns.affinities.max(cells.min(affinity::MOST_COLUMNS));
            if self.header.ends_in_devices {
                columns.nics = columns
                    .nics
                    .max(links.saturating_sub(self.header.gpus.len()));
            }
        }
        columns
    }

    /// The GPUs' rows as pasted. Comparing them finds a repeated matrix without parsing it.
    pub fn row_texts(&self) -> Option<Vec<&str>> {
        Some(
            self.row_lines()
                .ok()?
                .into_iter()
                .map(|line| line.text.as_str())
                .collect(),
        )
    }

    /// One line for each GPU of the header. Other lines may come between them, as in a log.
    fn row_lines(&self) -> Result<Vec<&Line>, MachineError> {
        let mut rest = self.body;
        let mut lines: Vec<&Line> = Vec::new();
        for gpu in &self.header.gpus {
            let label = format!("GPU{gpu}");
            let (skipped, from_row) =
                rest.split_at(rest.iter().position(Line::is_gpu_row).unwrap_or(rest.len()));
            match from_row.split_first() {
                Some((line, after)) if gpu_number(line.words()[0]) == Some(*gpu) => {
                    lines.push(line);
                    rest = after;
                }
                other => {
                    let previous = lines.last().map_or(self.line, |line| line.number);
                    return Err(missing_row(
                        &label,
                        skipped,
                        other.map(|(line, _)| line),
                        previous,
                    ));
                }
            }
        }
        // A log's prefix is a line of its own, so a surplus row may come second.
        if let Some(extra) = rest.iter().take(2).find(|line| line.is_gpu_row()) {
            let cause = format!(
                "the header has no column for this row of {}",
                extra.words()[0]
            );
            return Err(refusal(extra.number, &cause));
        }
        Ok(lines)
    }

    fn row(&self, index: usize, line: &Line, layout: Columns) -> Result<Row, String> {
        let words = line.words();
        let label = words[0];
        let (links, tail) =
            words[1..].split_at(words[1..].iter().take_while(|word| is_link(word)).count());
        let columns = self.header.gpus.len() + layout.nics;
        if links.len() < columns
            && let Some(word) = tail.first().filter(|word| !is_affinity(word))
        {
            return Err(not_a_link(label, word));
        }
        if links.len() != columns {
            let fault = if links.len() < columns {
                "is cut short"
            } else {
                "is too long"
            };
            return Err(format!(
                "the row of {label} {fault}: it has {} links, and the header has {columns} devices",
                links.len()
            ));
        }
        let mut to_gpus = links
            .iter()
            .map(|word| cell(word))
            .collect::<Result<Vec<_>, _>>()?;
        if let Some(at) = (0..columns).find(|&at| (to_gpus[at] == Cell::Itself) != (at == index)) {
            return Err(format!(
                "the row of {label} has {} in column {}, but X belongs in its own column and no other",
                links[at],
                at + 1
            ));
        }
        let to_nics = to_gpus.split_off(self.header.gpus.len());
        let affinity = affinities(label, tail, layout.affinities)?;
        Ok(Row {
            number: self.header.gpus[index],
            to_gpus,
            to_nics,
            affinity,
        })
    }

    fn check_agreement(&self, row: &Row, earlier: &[Row], lines: &[&Line]) -> Result<(), String> {
        let this = earlier.len();
        let Some(other) =
            (0..this).find(|&other| earlier[other].to_gpus[this] != row.to_gpus[other])
        else {
            return Ok(());
        };
        let (here, there) = (lines[this].words(), lines[other].words());
        Err(format!(
            "the matrix contradicts itself: {0} to {1} is {2}, but {1} to {0} is {3} on line {4}",
            here[0],
            there[0],
            here[other + 1],
            there[this + 1],
            lines[other].number
        ))
    }

    /// A paste that stops within the last row's affinities would otherwise pass for blank ones.
    fn check_last_row_is_whole(&self, lines: &[&Line]) -> Result<(), MachineError> {
        let [others @ .., last] = lines else {
            return Ok(());
        };
        let words = last.words();
        let ends_paste = self.body.last().is_some_and(|end| std::ptr::eq(end, *last));
        let shortest = others.iter().map(|line| line.words().len()).min();
        if ends_paste && shortest > Some(words.len()) && words.last() != Some(&"N/A") {
            let cause = format!("the row of {} is cut short in its affinities", words[0]);
            return Err(refusal(last.number, &cause));
        }
        Ok(())
    }
}

fn affinities(label: &str, tail: &[&str], columns: usize) -> Result<Affinity, String> {
    let (cells, after) = tail.split_at(tail.iter().take_while(|word| is_affinity(word)).count());
    if cells.len() > columns {
        return Err(format!(
            "the row of {label} has more affinities than the header"
        ));
    }
    // A remark may follow a whole row.
    if let Some(word) = after.first().filter(|_| cells.len() < columns) {
        return Err(format!(
            "{} in the row of {label} is not an affinity",
            quoted(word)
        ));
    }
    affinity::read(cells, columns)
}

fn cell(word: &str) -> Result<Cell, String> {
    match (level_names::parse(word), word.strip_prefix("NV")) {
        (Some(level), _) => Ok(Cell::Pcie(level)),
        (None, Some(count)) => (count.parse().ok())
            .filter(|count| (1..=limits::NVLINKS).contains(count))
            .map(Cell::NvLinks)
            .ok_or_else(|| {
                format!(
                    "{} is not within NV1 to NV{}",
                    quoted(word),
                    limits::NVLINKS
                )
            }),
        (None, None) => Ok(Cell::Itself),
    }
}

fn missing_row(
    label: &str,
    skipped: &[Line],
    found: Option<&Line>,
    previous: usize,
) -> MachineError {
    // A row whose first cell is damaged does not look like a row.
    for line in skipped.iter().filter(|line| line.number <= previous + 2) {
        if let Some(pair) = line.words().windows(2).find(|pair| pair[0] == label) {
            return refusal(line.number, &not_a_link(label, pair[1]));
        }
    }
    match found {
        Some(line) => refusal(
            line.number,
            &format!(
                "the header calls for the row of {label} here, not {}",
                line.words()[0]
            ),
        ),
        None => refusal(
            previous,
            &format!("the matrix is cut short before the row of {label}"),
        ),
    }
}

fn not_a_link(label: &str, word: &str) -> String {
    format!(
        "{} in the row of {label} is not one of X, NV#, PIX, PXB, PHB, NODE and SYS",
        quoted(word)
    )
}

pub(super) fn refusal(line: usize, cause: &str) -> MachineError {
    MachineError::at_line(line, format!("{cause}; {PASTE_AGAIN}"))
}
