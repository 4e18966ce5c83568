//! Arranges a machine on a grid: a column for each GPU, and a row for each level of the PCIe tree.

use std::ops::Range;

use gpuferry::{Gpu, Link, PcieLink, Topology};

/// What a [`Part`] is.
pub enum Kind<'a> {
    /// GPUs that reach each other without crossing to another NUMA node, and their node if known.
    Cpu(Option<u32>),
    /// Shown only where several devices share one.
    HostBridge,
    Switch,
    Gpu(&'a Gpu),
}

/// Something in the PCIe tree. Its parent is in the row above, and spans its columns.
pub struct Part<'a> {
    pub kind: Kind<'a>,
    pub columns: Range<usize>,
    pub depth: usize,
    pub uplink: Option<PcieLink>,
}

/// The NVLinks that run straight between two GPUs, drawn as a bracket under them.
pub struct Bracket {
    pub columns: [usize; 2],
    pub links: u32,
    /// How far down it runs. Brackets in one lane never meet.
    pub lane: usize,
}

#[derive(Default)]
pub struct Layout<'a> {
    /// From left to right.
    pub gpus: Vec<&'a Gpu>,
    pub parts: Vec<Part<'a>>,
    pub brackets: Vec<Bracket>,
}

/// Each GPU joins the first group with whose first member it belongs.
fn groups<'a>(gpus: &[&'a Gpu], together: impl Fn(&Gpu, &Gpu) -> bool) -> Vec<Vec<&'a Gpu>> {
    let mut groups: Vec<Vec<&Gpu>> = Vec::new();
    for &gpu in gpus {
        match groups.iter_mut().find(|group| together(group[0], gpu)) {
            Some(group) => group.push(gpu),
            None => groups.push(vec![gpu]),
        }
    }
    groups
}

/// The uplink of the switch above `gpu` that has `level` other switches between it and the host.
fn switch_uplink(gpu: &Gpu, level: usize) -> Option<PcieLink> {
    gpu.pcie_path().iter().skip(1).rev().nth(level).copied()
}

fn share_switch(a: &Gpu, b: &Gpu, level: usize) -> bool {
    switch_uplink(a, level)
        .zip(switch_uplink(b, level))
        .is_some_and(|(a, b)| a.id() == b.id())
}

impl<'a> Layout<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let nearer_than = |too_far: &'static [Link]| {
            move |a: &Gpu, b: &Gpu| {
                share_switch(a, b, 0)
                    || topology
                        .link_without_nvlink(a.ordinal(), b.ordinal())
                        .is_none_or(|link| !too_far.contains(&link))
            }
        };
        let mut layout = Self::default();
        for near in groups(
            &topology.gpus().iter().collect::<Vec<_>>(),
            nearer_than(&[Link::Sys]),
        ) {
            let node = near[0].numa_node();
            let node = node.filter(|_| near.iter().all(|gpu| gpu.numa_node() == node));
            layout.add(Kind::Cpu(node), near.len(), 0, None);
            for bridged in groups(&near, nearer_than(&[Link::Node, Link::Sys])) {
                let is_shared = bridged[1..]
                    .iter()
                    .any(|gpu| !share_switch(bridged[0], gpu, 0));
                if is_shared {
                    layout.add(Kind::HostBridge, bridged.len(), 1, None);
                }
                layout.add_devices(&bridged, 0, 1 + usize::from(is_shared));
            }
        }
        layout.add_brackets(topology);
        layout
    }

    pub fn cpus(&self) -> impl Iterator<Item = &Part<'a>> {
        self.parts
            .iter()
            .filter(|part| matches!(part.kind, Kind::Cpu(_)))
    }

    /// A part that spans the next `count` GPUs to be placed.
    fn add(&mut self, kind: Kind<'a>, count: usize, depth: usize, uplink: Option<PcieLink>) {
        let first = self.gpus.len();
        self.parts.push(Part {
            kind,
            columns: first..first + count,
            depth,
            uplink,
        });
    }

    fn add_devices(&mut self, gpus: &[&'a Gpu], level: usize, depth: usize) {
        for group in groups(gpus, |a, b| share_switch(a, b, level)) {
            let first = group[0];
            if let Some(uplink) = switch_uplink(first, level) {
                self.add(Kind::Switch, group.len(), depth, Some(uplink));
                self.add_devices(&group, level + 1, depth + 1);
            } else {
                self.add(
                    Kind::Gpu(first),
                    1,
                    depth,
                    first.pcie_path().first().copied(),
                );
                self.gpus.push(first);
            }
        }
    }

    /// The short ones go first, so that the long ones pass under them.
    fn add_brackets(&mut self, topology: &Topology) {
        let count = self.gpus.len();
        // For the gap to the right of each column.
        let mut lanes_taken = vec![0; count];
        for span in 1..count {
            for (left, right) in (0..count - span).map(|left| (left, left + span)) {
                let (a, b) = (self.gpus[left], self.gpus[right]);
                let switched = a.nvswitch_links().min(b.nvswitch_links());
                match topology.link(a.ordinal(), b.ordinal()) {
                    Some(Link::NvLink(all)) if all > switched => {
                        let gaps = &mut lanes_taken[left..right];
                        let lane = gaps.iter().copied().max().unwrap_or(0);
                        gaps.fill(lane + 1);
                        let links = all - switched;
                        self.brackets.push(Bracket {
                            columns: [left, right],
                            links,
                            lane,
                        });
                    }
                    _ => {}
                }
            }
        }
    }
}
