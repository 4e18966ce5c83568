//! How copies that run at once share the machine's directed resources.

use std::collections::{BTreeMap, BTreeSet};

/// A PCIe link, named by what is at its lower end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Port {
    Gpu(usize),
    Switch(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Resource {
    Up(Port),
    Down(Port),
    /// Both directions together, for a copy that alternates between them.
    BothWays(Port),
    NodeOut(u32),
    NodeIn(u32),
    NodeMemory(u32),
    NvLink(usize, usize),
    NvSwitchOut(usize),
    NvSwitchIn(usize),
    NvDuplex(usize),
    GpuMemory(usize),
    /// The driver's own staging, which all copies through one root port share.
    DriverStaging(Port),
    /// NCCL's kernels on one GPU, sending and receiving through host memory.
    NcclStaging(usize),
}

impl Resource {
    fn opposite(self) -> Option<Self> {
        match self {
            Self::Up(port) => Some(Self::Down(port)),
            Self::Down(port) => Some(Self::Up(port)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
struct Claim {
    resource: Resource,
    capacity: f64,
    /// For a copy to or from the host: the capacity while another such copy goes the other way.
    duplex_capacity: Option<f64>,
}

/// The resources that every byte of a copy passes through.
#[derive(Clone)]
pub(crate) struct Path {
    claims: Vec<Claim>,
    /// The most that it can do however idle the machine is.
    limit: f64,
    /// The most that it can do while one of its links is busy in both directions.
    duplex_limit: f64,
}

impl Path {
    pub(super) fn new() -> Self {
        Self {
            claims: Vec::new(),
            limit: f64::INFINITY,
            duplex_limit: f64::INFINITY,
        }
    }

    pub(super) fn claim(&mut self, resource: Resource, capacity: f64) {
        self.claims.push(Claim {
            resource,
            capacity,
            duplex_capacity: None,
        });
        self.limit = self.limit.min(capacity);
    }

    /// Claims one direction of a link, which keeps `share` of its capacity while both are busy.
    pub(super) fn claim_duplex(&mut self, resource: Resource, capacity: f64, share: f64) {
        self.claims.push(Claim {
            resource,
            capacity,
            duplex_capacity: Some(capacity * share),
        });
        self.limit = self.limit.min(capacity);
    }

    pub fn then(mut self, next: Path) -> Self {
        self.claims.extend(next.claims);
        self.limited_to(next.limit)
    }

    pub fn limited_to(self, rate: f64) -> Self {
        Self {
            limit: self.limit.min(rate),
            ..self
        }
    }

    /// The same, held back only by its resources.
    pub fn without_limit(self) -> Self {
        Self {
            limit: f64::INFINITY,
            ..self
        }
    }

    pub fn limited_in_duplex_to(self, rate: f64) -> Self {
        Self {
            duplex_limit: self.duplex_limit.min(rate),
            ..self
        }
    }

    /// The same path for something that reaches only `fraction` of a copy engine's rate.
    pub fn at(self, fraction: f64) -> Self {
        Self {
            limit: self.limit * fraction,
            ..self
        }
    }
}

/// What each resource can carry, and the most that each path can, given which links are busy in
/// both directions.
fn capacities_and_limits(paths: &[&Path]) -> (BTreeMap<Resource, f64>, Vec<f64>) {
    let host_traffic: BTreeSet<Resource> = (paths.iter().flat_map(|path| &path.claims))
        .filter(|claim| claim.duplex_capacity.is_some())
        .map(|claim| claim.resource)
        .collect();
    let mut capacities = BTreeMap::new();
    let mut limits = Vec::new();
    for path in paths {
        let mut limit = path.limit;
        for claim in &path.claims {
            let mut capacity = claim.capacity;
            if let Some(duplex_capacity) = claim.duplex_capacity
                && claim
                    .resource
                    .opposite()
                    .is_some_and(|other| host_traffic.contains(&other))
            {
                capacity = duplex_capacity;
                limit = limit.min(path.duplex_limit);
            }
            let known = capacities.entry(claim.resource).or_insert(capacity);
            *known = capacity.min(*known);
        }
        limits.push(limit);
    }
    (capacities, limits)
}

/// The max-min fair rate of each path when all run at once.
pub(crate) fn fair_rates(paths: &[&Path]) -> Vec<f64> {
    let (mut left, limits) = capacities_and_limits(paths);
    let mut rates: Vec<Option<f64>> = vec![None; paths.len()];
    loop {
        let open: Vec<usize> = (0..paths.len())
            .filter(|&index| rates[index].is_none())
            .collect();
        let mut users: BTreeMap<Resource, f64> = BTreeMap::new();
        for claim in open.iter().flat_map(|&index| &paths[index].claims) {
            *users.entry(claim.resource).or_default() += 1.0;
        }
        let fair = |&index: &usize| {
            let claims = paths[index].claims.iter();
            let shares = claims.map(|claim| left[&claim.resource] / users[&claim.resource]);
            shares.fold(limits[index], f64::min)
        };
        let offers: Vec<f64> = open.iter().map(fair).collect();
        let Some(lowest) = offers.iter().copied().reduce(f64::min) else {
            return rates.into_iter().flatten().collect();
        };
        for (&index, _) in open
            .iter()
            .zip(offers)
            .filter(|(_, offer)| *offer <= lowest)
        {
            rates[index] = Some(lowest);
            for claim in &paths[index].claims {
                left.entry(claim.resource)
                    .and_modify(|capacity| *capacity -= lowest);
            }
        }
    }
}
