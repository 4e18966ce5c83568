//! The machine file's keys. `docs/machines.md` says what each means.

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::host::HostEntry;

/// Version 2 added the `[host]` table.
pub(super) const FORMAT_VERSION: i64 = 2;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub format_version: i64,
    pub name: Option<Spanned<String>>,
    pub cpu_count: Option<Spanned<u32>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub iommu: bool,
    pub peer_access: Option<Spanned<Peers>>,
    pub host: Option<Spanned<HostEntry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub switch: Vec<Spanned<SwitchEntry>>,
    #[serde(default)]
    pub gpu: Vec<Spanned<GpuEntry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nvlink: Vec<Spanned<NvLinkEntry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reported_level: Vec<Spanned<LevelEntry>>,
}

#[derive(Deserialize, Serialize)]
#[serde(
    untagged,
    expecting = r#"expected "all", "nvlink", "none" or pairs such as [[0, 1], [1, 0]]"#
)]
pub(super) enum Peers {
    Named(String),
    Pairs(Vec<Vec<usize>>),
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SwitchEntry {
    pub name: String,
    pub parent: Option<String>,
    pub pcie: Option<u32>,
    pub width: Option<u32>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct GpuEntry {
    pub model: Option<String>,
    pub count: Option<usize>,
    pub name: Option<String>,
    pub compute_capability: Option<String>,
    pub memory: Option<String>,
    pub uuid: Option<String>,
    pub pci: Option<String>,
    pub smi_index: Option<u32>,
    pub mig: Option<bool>,
    pub numa_node: Option<u32>,
    pub cpus: Option<String>,
    pub domain: Option<u32>,
    pub host_bridge: Option<u32>,
    pub switch: Option<String>,
    pub pcie: Option<u32>,
    pub width: Option<u32>,
    pub nvswitch_links: Option<u32>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NvLinkEntry {
    pub gpus: Vec<usize>,
    pub links: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LevelEntry {
    pub gpus: Vec<usize>,
    pub level: String,
}
