//! How copies that run at once share the machine's directed resources.

use std::collections::{BTreeMap, BTreeSet};

use super::costs::GB;
use crate::fault::Action;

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
    /// What one GPU's kernels read from PCIe peers, and what they write to them.
    PeerReads(usize),
    PeerWrites(usize),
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
    loss: Loss,
    /// The bytes that pass through it for each of the path's.
    weight: f64,
}

/// When a resource carries less than its capacity, and what it carries then.
#[derive(Clone, Copy)]
enum Loss {
    Never,
    /// While another copy to or from the host goes the other way. The capacity rises toward `even`
    /// as the other direction's traffic falls to `even`.
    InDuplex {
        capacity: f64,
        even: f64,
    },
    /// While the resource is also claimed for a GPU other than `peer`.
    WithSeveralPeers {
        capacity: f64,
        peer: usize,
    },
}

/// The resources that every byte of a copy passes through.
#[derive(Clone)]
pub(crate) struct Path {
    claims: Vec<Claim>,
    /// The most that it can do however idle the machine is.
    limit: f64,
    /// The most that it can do while one of its links is busy in both directions.
    duplex_limit: f64,
    /// How many copies between peers it stands for.
    pub(super) peer_copies: usize,
}

impl Path {
    pub fn new() -> Self {
        Self {
            claims: Vec::new(),
            limit: f64::INFINITY,
            duplex_limit: f64::INFINITY,
            peer_copies: 0,
        }
    }

    pub(super) fn claim(&mut self, resource: Resource, capacity: f64) {
        self.claims.push(Claim {
            weight: 1.0,
            resource,
            capacity,
            loss: Loss::Never,
        });
        self.limit = self.limit.min(capacity);
    }

    /// Claims one direction of a link, which keeps `share` of its capacity while both are busy.
    /// Both directions can carry `even` at once.
    pub(super) fn claim_duplex(
        &mut self,
        resource: Resource,
        capacity: f64,
        share: f64,
        even: f64,
    ) {
        self.claims.push(Claim {
            weight: 1.0,
            resource,
            capacity,
            loss: Loss::InDuplex {
                capacity: capacity * share,
                even,
            },
        });
        self.limit = self.limit.min(capacity);
    }

    /// Claims a resource that has no limit for one peer at a time, and `capacity` for several.
    pub(super) fn claim_for_peer(&mut self, resource: Resource, peer: usize, capacity: f64) {
        self.claims.push(Claim {
            weight: 1.0,
            resource,
            capacity: f64::INFINITY,
            loss: Loss::WithSeveralPeers { capacity, peer },
        });
    }

    pub fn then(mut self, next: Path) -> Self {
        self.claims.extend(next.claims);
        self.peer_copies += next.peer_copies;
        self.limited_to(next.limit)
    }

    /// The same, while `weight` bytes take `other` for each of its own. The other's limit does not count.
    pub fn alongside(mut self, other: &Path, weight: f64) -> Self {
        if weight > 0.0 {
            let weighted = |claim: &Claim| Claim {
                weight: claim.weight * weight,
                ..*claim
            };
            self.claims.extend(other.claims.iter().map(weighted));
            self.peer_copies += other.peer_copies;
            self.duplex_limit = self.duplex_limit.min(other.duplex_limit / weight);
        }
        self
    }

    pub fn limit(&self) -> f64 {
        self.limit
    }

    pub fn limited_to(self, rate: f64) -> Self {
        Self {
            limit: self.limit.min(rate),
            ..self
        }
    }

    /// The same, held back only by the capacities of its links.
    pub fn on_links_alone(mut self) -> Self {
        self.claims
            .retain(|claim| !matches!(claim.loss, Loss::WithSeveralPeers { .. }));
        Self {
            limit: f64::INFINITY,
            ..self
        }
    }

    /// The same under a fault's rate. Any other action leaves it as it is.
    pub fn slowed_by(self, action: Action) -> Self {
        let rate = |gbs: f64| (gbs * GB).max(1.0);
        match action {
            Action::Rate(gbs) => self.limited_to(rate(gbs)),
            Action::DuplexRate(gbs) => Self {
                duplex_limit: self.duplex_limit.min(rate(gbs)),
                ..self
            },
            _ => self,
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
/// both directions and which GPUs reach several peers.
fn capacities_and_limits(paths: &[&Path]) -> (BTreeMap<Resource, f64>, Vec<f64>) {
    let (mut host_traffic, mut first_peers, mut with_several_peers) =
        (BTreeSet::new(), BTreeMap::new(), BTreeSet::new());
    for claim in paths.iter().flat_map(|path| &path.claims) {
        match claim.loss {
            Loss::Never => {}
            Loss::InDuplex { .. } => _ = host_traffic.insert(claim.resource),
            Loss::WithSeveralPeers { peer, .. } => {
                if *first_peers.entry(claim.resource).or_insert(peer) != peer {
                    with_several_peers.insert(claim.resource);
                }
            }
        }
    }
    let is_in_duplex = |resource: Resource| {
        resource
            .opposite()
            .is_some_and(|other| host_traffic.contains(&other))
    };
    let mut capacities = BTreeMap::new();
    let mut limits = Vec::new();
    for path in paths {
        let mut limit = path.limit;
        for claim in &path.claims {
            let capacity = match claim.loss {
                Loss::InDuplex { capacity, .. } if is_in_duplex(claim.resource) => {
                    limit = limit.min(path.duplex_limit);
                    capacity
                }
                Loss::WithSeveralPeers { capacity, .. }
                    if with_several_peers.contains(&claim.resource) =>
                {
                    capacity
                }
                _ => claim.capacity,
            };
            let known = capacities.entry(claim.resource).or_insert(capacity);
            *known = capacity.min(*known);
        }
        limits.push(limit);
    }
    (capacities, limits)
}

/// The max-min fair rate of each path when all run at once.
pub(crate) fn fair_rates(paths: &[&Path]) -> Vec<f64> {
    let (mut capacities, limits) = capacities_and_limits(paths);
    let rates = share(paths, capacities.clone(), &limits);
    let traffic_on = |resource: Option<Resource>| -> f64 {
        let uses = |path: &Path| {
            path.claims
                .iter()
                .filter(|claim| Some(claim.resource) == resource)
                .map(|claim| claim.weight)
                .sum::<f64>()
        };
        paths
            .iter()
            .zip(&rates)
            .map(|(path, rate)| uses(path) * rate)
            .sum()
    };
    // One direction of a link takes up what the other leaves unused.
    let mut has_risen = false;
    for claim in paths.iter().flat_map(|path| &path.claims) {
        if let Loss::InDuplex { even, .. } = claim.loss
            && let Some(capacity) = capacities.get_mut(&claim.resource)
            && *capacity < even
        {
            let left = even.min(2.0 * even - traffic_on(claim.resource.opposite()));
            has_risen |= left > *capacity;
            *capacity = capacity.max(left);
        }
    }
    if has_risen {
        share(paths, capacities, &limits)
    } else {
        rates
    }
}

/// Divides what is `left` of each resource, by raising all rates together until each meets a limit.
fn share(paths: &[&Path], mut left: BTreeMap<Resource, f64>, limits: &[f64]) -> Vec<f64> {
    let mut rates: Vec<Option<f64>> = vec![None; paths.len()];
    loop {
        let open: Vec<usize> = (0..paths.len())
            .filter(|&index| rates[index].is_none())
            .collect();
        let mut users: BTreeMap<Resource, f64> = BTreeMap::new();
        for claim in open.iter().flat_map(|&index| &paths[index].claims) {
            *users.entry(claim.resource).or_default() += claim.weight;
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
                    .and_modify(|capacity| *capacity -= lowest * claim.weight);
            }
        }
    }
}
