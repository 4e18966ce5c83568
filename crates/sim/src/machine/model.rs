//! GPU models. `docs/simulator.md` gives the source of each speed, and says which are assumed.

#![allow(missing_docs)]

/// What the simulator knows about one kind of GPU.
#[derive(Debug, PartialEq)]
pub struct Model {
    /// Its name in `--gpu` and in machine files.
    pub key: &'static str,
    /// Its name in the driver.
    pub name: &'static str,
    /// PCI device ids.
    pub device_ids: &'static [u16],
    pub compute_capability: (u32, u32),
    pub memory_gib: u64,
    pub pcie_generation: u32,
    /// Whether the stock driver offers peer access over PCIe.
    pub pcie_peer_access: bool,
    /// How many NVLinks the GPU has.
    pub nvlink_budget: u32,
    /// Payload GB/s of a copy within the GPU: half of the traffic that benchmarks print.
    pub local_gbs: f64,
    pub family: &'static Family,
}

/// Speeds that the GPUs of one design share.
#[derive(Debug, PartialEq)]
pub struct Family {
    /// The driver's own copy through the host, as a fraction of the slower host link.
    pub bounce_one_way: f64,
    /// The same with both directions running, added together.
    pub bounce_both_ways: f64,
    /// GB/s of one NVLink in one direction.
    pub nvlink_gbs: f64,
    /// The most GB/s that a GPU's NVLinks carry in both directions together.
    pub nvlink_duplex_gbs: f64,
}

const fn family(bounce_one_way: f64, bounce_both_ways: f64, nvlink_gbs: f64) -> Family {
    Family { bounce_one_way, bounce_both_ways, nvlink_gbs, nvlink_duplex_gbs: f64::INFINITY }
}

// Each fraction is a published rate over the host link of the machine that it was measured on:
// 11.8 GB/s for Gen3, 26.3 for Gen4 and 55.1 for Gen5.
const PASCAL: Family = family(10.7 / 11.8, 17.9 / 11.8, 18.41);
const VOLTA: Family = family(11.7 / 11.8, 16.5 / 11.8, 145.57 / 6.0);
const TURING: Family = family(11.4 / 11.8, VOLTA.bounce_both_ways, VOLTA.nvlink_gbs);
const GA100: Family =
    Family { nvlink_duplex_gbs: 424.0, ..family(20.0 / 26.3, 24.3 / 26.3, 274.0 / 12.0) };
const GA102: Family = family(11.3 / 26.3, 16.75 / 26.3, 52.25 / 4.0);
const GA102_PRO: Family = family(GA102.bounce_one_way, 20.0 / 26.3, GA102.nvlink_gbs);
const ADA: Family = family(22.2 / 26.3, 31.3 / 26.3, GA102.nvlink_gbs);
const HOPPER: Family = family(37.1 / 55.1, 37.1 / 55.1 * 24.3 / 20.0, 376.0 / 18.0);
// The faster of two published machines, whose link gives 56.3.
const BLACKWELL: Family = family(45.8 / 56.3, 65.9 / 56.3, 2.0 * HOPPER.nvlink_gbs);

macro_rules! models {
    ($($key:literal $name:literal $ids:tt $cc:tt $gib:literal $pcie:literal $p2p:literal $links:literal $local:literal $family:ident;)*) => {
        &[$(Model {
            key: $key,
            name: $name,
            device_ids: &$ids,
            compute_capability: $cc,
            memory_gib: $gib,
            pcie_generation: $pcie,
            pcie_peer_access: $p2p,
            nvlink_budget: $links,
            local_gbs: $local,
            family: &$family,
        }),*]
    };
}

// Key, name, device ids, compute capability, GiB, PCIe generation, PCIe peer access, NVLinks,
// local GB/s, family.
static MODELS: &[Model] = models! {
    "gtx1080ti"  "NVIDIA GeForce GTX 1080 Ti"     [0x1b06]                 (6, 1)  11  3 true  0  190.0  PASCAL;
    "p100"       "Tesla P100-SXM2-16GB"           [0x15f8, 0x15f9]         (6, 0)  16  3 true  4  250.0  PASCAL;
    "v100"       "Tesla V100-SXM2-32GB"           [0x1db1, 0x1db4, 0x1db5, 0x1db6, 0x1db8] (7, 0) 32 3 true 6 425.0 VOLTA;
    "rtx2080ti"  "NVIDIA GeForce RTX 2080 Ti"     [0x1e04, 0x1e07]         (7, 5)  11  3 false 2  260.0  TURING;
    "titanrtx"   "NVIDIA TITAN RTX"               [0x1e02]                 (7, 5)  24  3 false 2  280.0  TURING;
    "t4"         "Tesla T4"                       [0x1eb8]                 (7, 5)  16  3 true  0  130.0  TURING;
    "a100"       "NVIDIA A100-SXM4-80GB"          [0x20b0, 0x20b2, 0x20b5, 0x20f1] (8, 0) 80 4 true 12 780.0 GA100;
    "a800"       "NVIDIA A800-SXM4-80GB"          [0x20f3, 0x20f5]         (8, 0)  80  4 true  8  780.0  GA100;
    "rtx3090"    "NVIDIA GeForce RTX 3090"        [0x2203, 0x2204]         (8, 6)  24  4 false 4  415.0  GA102;
    "a6000"      "NVIDIA RTX A6000"               [0x2230]                 (8, 6)  48  4 true  4  330.0  GA102_PRO;
    "a40"        "NVIDIA A40"                     [0x2235]                 (8, 6)  48  4 true  4  283.0  GA102_PRO;
    "a10g"       "NVIDIA A10G"                    [0x2236, 0x2237]         (8, 6)  24  4 false 0  250.0  GA102_PRO;
    "rtx4090"    "NVIDIA GeForce RTX 4090"        [0x2684, 0x2685]         (8, 9)  24  4 false 0  458.0  ADA;
    "rtx4080"    "NVIDIA GeForce RTX 4080"        [0x2702, 0x2704]         (8, 9)  16  4 false 0  310.0  ADA;
    "rtx6000ada" "NVIDIA RTX 6000 Ada Generation" [0x26b1]                 (8, 9)  48  4 true  0  405.0  ADA;
    "rtx4000ada" "NVIDIA RTX 4000 Ada Generation" [0x27b2]                 (8, 9)  20  4 true  0  150.0  ADA;
    "l40s"       "NVIDIA L40S"                    [0x26b5, 0x26b9]         (8, 9)  48  4 true  0  360.0  ADA;
    "l20"        "NVIDIA L20"                     [0x26ba]                 (8, 9)  48  4 true  0  360.0  ADA;
    "l4"         "NVIDIA L4"                      [0x27b8]                 (8, 9)  24  4 true  0  125.0  ADA;
    "h100"       "NVIDIA H100 80GB HBM3"          [0x2321, 0x2330, 0x2331] (9, 0)  80  5 true  18 1245.0 HOPPER;
    "h800"       "NVIDIA H800"                    [0x2322, 0x2324]         (9, 0)  80  5 true  8  1245.0 HOPPER;
    "h200"       "NVIDIA H200"                    [0x2335, 0x233b]         (9, 0)  141 5 true  18 1780.0 HOPPER;
    "b200"       "NVIDIA B200"                    [0x2901, 0x2941]         (10, 0) 180 5 true  18 3000.0 BLACKWELL;
    "rtx5090"    "NVIDIA GeForce RTX 5090"        [0x2b85]                 (12, 0) 32  5 false 0  825.0  BLACKWELL;
    "rtxpro6000" "NVIDIA RTX PRO 6000 Blackwell"  [0x2bb1, 0x2bb4, 0x2bb5] (12, 0) 96  5 true  0  805.0  BLACKWELL;
};

impl Model {
    /// Every model.
    pub fn all() -> &'static [Model] {
        MODELS
    }

    /// The model with this key.
    pub fn by_key(key: &str) -> Option<&'static Model> {
        MODELS.iter().find(|model| model.key == key)
    }

    /// The model that best stands for a real GPU: the one that it is named after, or else the
    /// first of the nearest compute capability.
    pub fn nearest(name: &str, compute_capability: (u32, u32)) -> &'static Model {
        let squeezed = name.to_lowercase().replace(' ', "");
        let rank = |(major, minor): (u32, u32)| u64::from(major) * 10 + u64::from(minor);
        let distance =
            |model: &Model| rank(model.compute_capability).abs_diff(rank(compute_capability));
        let named = |model: &Model| if squeezed.contains(model.key) { model.key.len() } else { 0 };
        (MODELS.iter())
            .min_by_key(|model| (distance(model), std::cmp::Reverse(named(model))))
            .unwrap_or(&MODELS[0])
    }
}
