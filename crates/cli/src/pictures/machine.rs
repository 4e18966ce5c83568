//! A picture of a machine.

pub fn topology(_topology: &gpuferry::Topology, provenance: &str) -> String {
    svg::Document::new().add(svg::node::element::Text::new(provenance)).to_string()
}
