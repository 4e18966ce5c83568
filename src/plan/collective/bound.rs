//! The least time that a collective can take, from the bytes that must cross each link. It does not
//! look at any schedule.

use foldhash::HashMap;

use super::shape::Kind;
use super::traffic::Traffic;
use crate::plan::knowledge::Knowledge;
use crate::plan::path::Location;
use crate::plan::planner::Planner;
use crate::plan::request::Request;
use crate::plan::speeds::{Claims, Resource, slowest};
use crate::topology::{Link, Topology};

/// The best published rates are up to this much over the planner's guesses, and a bound must hold for those.
const PCIE_HEADROOM: f64 = 1.035;
const NVLINK_HEADROOM: f64 = 1.015;

/// What each of `n` members must send and fetch, in whole buffers.
fn sent_and_fetched(kind: Kind, n: f64, cpu_reduces: bool) -> (f64, f64) {
    let others = (n - 1.0) / n;
    match kind {
        Kind::Gather => (1.0 / n, others),
        // An element is fetched n - 1 times before any GPU has its sum, and as often again after.
        Kind::Reduce if !cpu_reduces => (1.0, 2.0 * others),
        Kind::Reduce => (1.0, 1.0),
        Kind::ReduceScatter if cpu_reduces => (others, 1.0 / n),
        Kind::ReduceScatter | Kind::AllToAll => (others, others),
    }
}

/// What must leave a socket that has `k` of the `n` members. Inputs cross as they are, since adding
/// up each socket's first would change the order of the sum.
fn leaving_a_socket(kind: Kind, k: f64, n: f64) -> f64 {
    match kind {
        Kind::Gather => k / n,
        Kind::ReduceScatter | Kind::AllToAll => k * (n - k) / n,
        // Only each element's sum is certain to cross, or else an input of it.
        Kind::Reduce => 1.0,
    }
}

/// For a collective in which every member has an input and an output, and the larger has `bytes`.
pub(crate) fn least_seconds(
    topology: &Topology,
    request: &Request,
    bytes: usize,
    cpu_reduces: bool,
) -> f64 {
    let shape = request.collective.as_ref().expect("it is a collective's");
    let (kind, gpus) = (shape.kind, &shape.gpus()[..]);
    // With nothing learned, so that a slow link shows as a shortfall.
    let planner = &Planner {
        topology,
        knowledge: &Knowledge::default(),
        request,
    };
    if gpus.len() == 1 {
        return 0.0;
    }
    let n = gpus.len() as f64;
    let (sent, fetched) = sent_and_fetched(kind, n, cpu_reduces);
    let is_peer = |a: usize, b: usize| a == b || topology.peer_access(a, b);
    let has_peers = gpus
        .iter()
        .any(|&a| gpus.iter().any(|&b| a != b && is_peer(a, b)));

    let mut over_pcie = Traffic::default();
    let mut over_nvlink: f64 = 0.0;
    let mut on_node: HashMap<Option<u32>, f64> = HashMap::default();
    for &gpu in gpus {
        let (own, host) = (Location::Gpu(gpu), Location::Host(planner.node(gpu)));
        let nvlink_rate = nvlink_rate(planner, gpu, gpus);
        if nvlink_rate > 0.0 {
            over_nvlink = over_nvlink.max(sent_and_fetched(kind, n, false).1 / nvlink_rate);
            continue;
        }
        *on_node.entry(planner.node(gpu)).or_default() += 1.0;
        // Peers behind one switch need not use its uplink, so then only a GPU's own link counts.
        let (up, down) = (planner.between(own, host), planner.between(host, own));
        let links = if has_peers { 1 } else { up.len() };
        over_pcie.add(&up[..links], sent, !has_peers);
        over_pcie.add(&down[down.len() - links..], fetched, !has_peers);
    }
    for (&node, &members) in on_node.iter().filter(|_| on_node.len() > 1) {
        let elsewhere = on_node
            .keys()
            .find(|&&other| other != node)
            .copied()
            .flatten();
        let mut out: Claims = planner.between(Location::Host(node), Location::Host(elsewhere));
        out.retain(|claim| matches!(claim.0, Resource::NodeOut(_)));
        over_pcie.add(&out, leaving_a_socket(kind, members, n), false);
    }
    let seconds_a_byte = f64::max(
        over_pcie.seconds_a_byte(topology) / PCIE_HEADROOM,
        over_nvlink / NVLINK_HEADROOM,
    );
    bytes as f64 * seconds_a_byte
}

/// Of all the NVLinks that lead to `gpu` from other members.
fn nvlink_rate(planner: &Planner, gpu: usize, gpus: &[usize]) -> f64 {
    let mut links = HashMap::default();
    for &other in gpus.iter().filter(|&&other| other != gpu) {
        if matches!(planner.topology.link(other, gpu), Some(Link::NvLink(_)))
            && planner.topology.peer_access(other, gpu)
        {
            let claims = planner.between(Location::Gpu(other), Location::Gpu(gpu));
            // Through a switch, every member's way ends in the same links.
            links.insert(claims[claims.len() - 1].0, slowest(&claims));
        }
    }
    links.values().sum()
}
