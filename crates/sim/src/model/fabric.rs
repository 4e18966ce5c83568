//! Which shared, directed resources a copy uses, and how copies share them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::costs::{self, GB};
use crate::machine::wiring::Wiring;

/// A PCIe link, named by what is at its lower end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Port {
    Gpu(usize),
    Switch(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Up(Port),
    Down(Port),
    NodeOut(u32),
    NodeIn(u32),
    NodeMemory(u32),
    NvLink(usize, usize),
    NvSwitchOut(usize),
    NvSwitchIn(usize),
    NvDuplex(usize),
    GpuMemory(usize),
    /// The driver's own staging, which all copies through one root port share.
    Bounce(Port),
}

#[derive(Clone, Copy)]
struct Claim {
    resource: Resource,
    capacity: f64,
}

/// The resources that every byte of a copy passes through.
#[derive(Clone)]
pub(crate) struct Course {
    claims: Vec<Claim>,
    /// The most that it can do however idle the machine is.
    limit: f64,
}

impl Course {
    fn new() -> Self {
        Self { claims: Vec::new(), limit: f64::INFINITY }
    }

    fn claim(&mut self, resource: Resource, capacity: f64) {
        self.claims.push(Claim { resource, capacity });
        self.limit = self.limit.min(capacity);
    }

    pub fn then(mut self, next: Course) -> Self {
        self.claims.extend(next.claims);
        self.limited_to(next.limit)
    }

    pub fn limited_to(self, rate: f64) -> Self {
        Self { limit: self.limit.min(rate), ..self }
    }

    /// The same course for something that reaches only `fraction` of a copy engine's rate.
    pub fn at(self, fraction: f64) -> Self {
        Self { limit: self.limit * fraction, ..self }
    }
}

/// The max-min fair rate of each course when all run at once.
pub(crate) fn share(courses: &[&Course]) -> Vec<f64> {
    let mut rates: Vec<Option<f64>> = vec![None; courses.len()];
    let claims = courses.iter().flat_map(|course| &course.claims);
    let mut left: BTreeMap<Resource, f64> =
        claims.map(|claim| (claim.resource, claim.capacity)).collect();
    loop {
        let open: Vec<usize> = (0..courses.len()).filter(|&index| rates[index].is_none()).collect();
        let mut users: BTreeMap<Resource, f64> = BTreeMap::new();
        for claim in open.iter().flat_map(|&index| &courses[index].claims) {
            *users.entry(claim.resource).or_default() += 1.0;
        }
        let fair = |course: &Course| {
            let shares =
                course.claims.iter().map(|claim| left[&claim.resource] / users[&claim.resource]);
            shares.fold(course.limit, f64::min)
        };
        let offers: Vec<f64> = open.iter().map(|&index| fair(courses[index])).collect();
        let Some(lowest) = offers.iter().copied().reduce(f64::min) else {
            return rates.into_iter().flatten().collect();
        };
        for (&index, _) in open.iter().zip(offers).filter(|(_, offer)| *offer <= lowest) {
            rates[index] = Some(lowest);
            for claim in &courses[index].claims {
                left.entry(claim.resource).and_modify(|capacity| *capacity -= lowest);
            }
        }
    }
}

/// A machine's links. GPUs are named by their place in the wiring, not by ordinal.
pub(crate) struct Fabric {
    wiring: Arc<Wiring>,
    generation: u32,
}

impl Fabric {
    pub fn new(wiring: Arc<Wiring>) -> Self {
        let generation = wiring.gpus.iter().map(|gpu| gpu.pcie.generation).max().unwrap_or(3);
        Self { wiring, generation }
    }

    /// The memory that a GPU is nearest to, whether or not the system admits it.
    pub fn node(&self, gpu: usize) -> u32 {
        self.wiring.gpus[gpu].numa_node.unwrap_or(self.wiring.gpus[gpu].domain)
    }

    /// The links from a GPU up to its root port, each with its rates down and up.
    fn ports(&self, gpu: usize) -> Vec<(Port, (f64, f64))> {
        let switches = self
            .wiring
            .switches_above(gpu)
            .map(|switch| (Port::Switch(switch), self.wiring.switches[switch].uplink));
        let own = (Port::Gpu(gpu), self.wiring.gpus[gpu].pcie);
        std::iter::once(own)
            .chain(switches)
            .map(|(port, link)| (port, costs::pcie_rates(link)))
            .collect()
    }

    fn over_pcie(
        &self,
        up: &[(Port, (f64, f64))],
        from: u32,
        to: u32,
        down: &[(Port, (f64, f64))],
    ) -> Course {
        let mut course = Course::new();
        up.iter().for_each(|&(port, (_, rate))| course.claim(Resource::Up(port), rate));
        if from != to {
            course.claim(Resource::NodeOut(from), costs::socket_rate(self.generation));
            course.claim(Resource::NodeIn(to), costs::socket_rate(self.generation));
        }
        down.iter().for_each(|&(port, (rate, _))| course.claim(Resource::Down(port), rate));
        course
    }

    pub fn node_memory_rate(&self) -> f64 {
        costs::node_memory_rate(self.generation)
    }

    fn with_memory(&self, mut course: Course, node: u32) -> Course {
        course.claim(Resource::NodeMemory(node), self.node_memory_rate());
        course
    }

    pub fn download(&self, gpu: usize, node: u32) -> Course {
        self.with_memory(self.over_pcie(&self.ports(gpu), self.node(gpu), node, &[]), node)
    }

    pub fn upload(&self, node: u32, gpu: usize) -> Course {
        self.with_memory(self.over_pcie(&[], node, self.node(gpu), &self.ports(gpu)), node)
    }

    pub fn within(&self, gpu: usize) -> Course {
        let mut course = Course::new();
        course.claim(Resource::GpuMemory(gpu), self.wiring.gpus[gpu].model.local_gbs * GB);
        course
    }

    /// A copy with peer access: over NVLink where there is any, else through the PCIe tree.
    pub fn peer(&self, from: usize, to: usize) -> Course {
        let (source, destination) = (&self.wiring.gpus[from], &self.wiring.gpus[to]);
        if self.wiring.nvlinks_between(from, to) == 0 {
            let (mut up, mut down) = (self.ports(from), self.ports(to));
            while up.len() > 1 && up.last().map(|link| link.0) == down.last().map(|link| link.0) {
                up.pop();
                down.pop();
            }
            return self.over_pcie(&up, self.node(from), self.node(to), &down);
        }
        let rate = |links: u32| f64::from(links) * source.model.family.nvlink_gbs * GB;
        let mut course = Course::new();
        match self.wiring.direct_nvlinks(from, to) {
            0 => {
                course.claim(Resource::NvSwitchOut(from), rate(source.nvswitch_links));
                course.claim(Resource::NvSwitchIn(to), rate(destination.nvswitch_links));
            }
            links => course.claim(Resource::NvLink(from, to), rate(links)),
        }
        for gpu in [from, to] {
            let duplex = self.wiring.gpus[gpu].model.family.nvlink_duplex_gbs;
            if duplex.is_finite() {
                course.claim(Resource::NvDuplex(gpu), duplex * GB);
            }
        }
        course
    }

    /// Down to the destination's node and up again.
    pub fn through_host(&self, from: usize, to: usize) -> Course {
        self.download(from, self.node(to)).then(self.upload(self.node(to), to))
    }

    /// The driver's own copy through the host.
    pub fn bounce(&self, from: usize, to: usize) -> Course {
        let mut course = self.through_host(from, to);
        let roots = [from, to].map(|gpu| *self.ports(gpu).last().expect("a GPU has its own port"));
        let shared = roots[0].0 == roots[1].0;
        for (gpu, (root, (down, up))) in [from, to].into_iter().zip(roots) {
            let family = self.wiring.gpus[gpu].model.family;
            let link = self
                .ports(gpu)
                .iter()
                .fold(f64::INFINITY, |slowest, (_, (down, up))| slowest.min(*down).min(*up));
            // A copy under one uplink claims it twice, so each claim counts for less than a whole.
            let scale = if shared { 2.0 * costs::BOUNCE_SHARED_UPLINK } else { 1.0 };
            course.claim(Resource::Bounce(root), family.bounce_both_ways * down.min(up) * scale);
            course = course.limited_to(family.bounce_one_way * link);
        }
        course
    }
}
