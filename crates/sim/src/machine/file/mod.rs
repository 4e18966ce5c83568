//! The machine file's keys. `docs/machines.md` says what each means.

mod gpu;
mod host;
mod read;
mod switches;
mod write;

use serde::{Deserialize, Serialize};
use toml::Spanned;

pub(super) use read::read;
pub(super) use write::write;

/// Version 2 added the `[host]` table.
const FORMAT_VERSION: i64 = 2;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct File {
    format_version: i64,
    name: Option<Spanned<String>>,
    cpu_count: Option<Spanned<u32>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    iommu: bool,
    peer_access: Option<Spanned<Peers>>,
    host: Option<Spanned<host::HostEntry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    switch: Vec<Spanned<SwitchEntry>>,
    #[serde(default)]
    gpu: Vec<Spanned<GpuEntry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    nvlink: Vec<Spanned<NvLinkEntry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    reported_level: Vec<Spanned<LevelEntry>>,
}

#[derive(Deserialize, Serialize)]
#[serde(
    untagged,
    expecting = r#"expected "all", "nvlink", "none" or pairs such as [[0, 1], [1, 0]]"#
)]
enum Peers {
    Named(String),
    Pairs(Vec<Vec<usize>>),
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct SwitchEntry {
    name: String,
    parent: Option<String>,
    pcie: Option<u32>,
    width: Option<u32>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct GpuEntry {
    model: Option<String>,
    count: Option<usize>,
    name: Option<String>,
    compute_capability: Option<String>,
    memory: Option<String>,
    uuid: Option<String>,
    pci: Option<String>,
    smi_index: Option<u32>,
    mig: Option<bool>,
    numa_node: Option<u32>,
    cpus: Option<String>,
    domain: Option<u32>,
    host_bridge: Option<u32>,
    switch: Option<String>,
    pcie: Option<u32>,
    width: Option<u32>,
    nvswitch_links: Option<u32>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct NvLinkEntry {
    gpus: Vec<usize>,
    links: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct LevelEntry {
    gpus: Vec<usize>,
    level: String,
}
