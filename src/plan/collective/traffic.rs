//! How long the busiest link takes for some traffic.

use foldhash::HashMap;

use crate::plan::resource::Resource;
use crate::plan::speeds::duplex_shares;
use crate::topology::Topology;

#[derive(Clone, Copy, Default)]
struct ResourceUse {
    /// For a byte of every part, if nothing goes the other way.
    seconds: f64,
    has_host_traffic: bool,
}

#[derive(Default)]
pub(in crate::plan) struct Traffic(HashMap<Resource, ResourceUse>);

impl Traffic {
    /// Passes each byte so many `times` through each of these links.
    pub fn add(&mut self, resources: &[(Resource, f64)], times: f64, is_host_traffic: bool) {
        for &(resource, capacity) in resources {
            let so_far = self.0.entry(resource).or_default();
            so_far.seconds += times / capacity;
            so_far.has_host_traffic |= is_host_traffic;
        }
    }

    /// A host link is slower while both of its directions are busy. At best they run together until
    /// one is done, and the other then runs alone.
    pub fn seconds_a_byte(&self, topology: &Topology) -> f64 {
        let mut longest: f64 = 0.0;
        for (&resource, up) in &self.0 {
            longest = longest.max(up.seconds);
            if let Resource::Up(link) = resource
                && let Some(down) = self.0.get(&Resource::Down(link))
                && up.has_host_traffic
                && down.has_host_traffic
            {
                let (up_share, down_share) = duplex_shares(topology, link);
                let together = f64::min(up.seconds / up_share, down.seconds / down_share);
                longest = longest
                    .max(up.seconds + down.seconds - together * (up_share + down_share - 1.0));
            }
        }
        longest
    }
}
