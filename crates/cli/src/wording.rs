//! How hardware is named, in the terminal and in pictures alike.

use gpuferry::{Gpu, PcieLink, Topology};

pub fn known(value: Option<u32>) -> String {
    value.map_or("?".into(), |value| value.to_string())
}

pub fn pcie(link: &PcieLink) -> String {
    format!("Gen{} x{}", known(link.generation()), known(link.width()))
}

/// A GPU's name without the brand.
pub fn model(gpu: &Gpu) -> &str {
    let brands = ["NVIDIA ", "GeForce ", "Tesla "];
    brands.iter().fold(gpu.name(), |name, brand| {
        name.strip_prefix(brand).unwrap_or(name)
    })
}

/// Each model once, with its count: `2 x RTX 3090, 1 x L4`.
pub fn models(topology: &Topology) -> String {
    let mut names: Vec<&str> = topology.gpus().iter().map(model).collect();
    names.sort_unstable();
    let counted = names
        .chunk_by(|a, b| a == b)
        .map(|same| format!("{} x {}", same.len(), same[0]));
    counted.collect::<Vec<_>>().join(", ")
}
