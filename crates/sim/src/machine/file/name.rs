//! The name and UUIDs of a machine that has none.

use super::write::write;
use crate::machine::wiring::{Gpu, Wiring};

/// Names a machine after its wiring, so that one machine has the same UUIDs in any format.
/// Stored profiles hold those UUIDs, so the hashed text must not change between releases.
pub(in crate::machine) fn name_after_content(wiring: &mut Wiring) {
    let model = wiring.gpus[0].model;
    let digest = Gpu::new(&write(wiring), 0, model).uuid.as_fields().0;
    let uniform = wiring.gpus.iter().all(|gpu| gpu.model == model);
    let kind = if uniform { model.key } else { "mixed" };
    let name = format!("{}x{kind}-{digest:08x}", wiring.gpus.len());
    for (index, gpu) in wiring.gpus.iter_mut().enumerate() {
        if gpu.uuid == Gpu::new(&wiring.name, index, gpu.model).uuid {
            gpu.uuid = Gpu::new(&name, index, gpu.model).uuid;
        }
    }
    wiring.name = name;
}
