//! Makes a machine of the output of `nvidia-smi topo -m`.

use super::nvlinks::Demand;
use super::{guess_model, matrix, nvlinks, paste, tree};
use crate::machine::assumptions::Topic;
use crate::machine::hints::CheckedHints;
use crate::machine::wiring::{Gpu, Wiring};
use crate::machine::{Machine, MachineError, defaults};

/// Gives `None` if the text holds no part of a matrix.
pub(super) fn read(text: &str, hints: &CheckedHints) -> Result<Option<Machine>, MachineError> {
    let lines = paste::lines(text);
    let blocks = matrix::find(&lines);
    let Some((first, others)) = blocks.split_first() else {
        return match lines.iter().find(|line| line.is_gpu_row()) {
            Some(row) => Err(matrix::refusal(
                row.number,
                "this row is not under the header of a link matrix (`topo -p2p` prints no links)",
            )),
            None => Ok(None),
        };
    };
    let rows = first.rows()?;
    let mut machine = Machine::from_wiring(Wiring::default());
    let pasted = first.row_texts();
    if let Some(other) = others.iter().find(|other| other.row_texts() != pasted) {
        machine.assumptions.add(
            Topic::Other,
            format!(
                "The matrix on line {} is read and a different one on line {} is not; remove the first to read that.",
                first.line, other.line
            ),
        );
    }

    let demand = Demand::of(&rows);
    let model = match hints.model {
        Some(model) => demand
            .check_fits(model)
            .map_err(|problem| MachineError::at_line(first.line, problem))?,
        None => guess_model::choose(text, &demand, hints.generation, &mut machine.assumptions),
    };
    machine.wiring.gpus = (rows.iter().enumerate())
        .map(|(index, row)| Gpu {
            numa_node: row.numa_node,
            cpus: row.cpus.clone(),
            ..Gpu::new("", index, model)
        })
        .collect();
    machine.note_assumed_generation(model.pcie_generation);
    nvlinks::wire(&mut machine, &rows, &demand);
    machine.note_excess_nvlinks();
    machine.assume_peer_access();
    tree::rebuild(&mut machine, &rows);
    machine.assume_cpu_count();
    defaults::name_after_content(&mut machine.wiring);
    Ok(Some(machine))
}
