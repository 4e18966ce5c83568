//! `gpuferry topo`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use gpuferry::{Gpu, Plan};
use serde_json::{Value, json};

use crate::arguments::{self, Reach};
use crate::failure::Failure;
use crate::files::write_file;
use crate::pictures;
use crate::session::Session;
use crate::table::table;
use crate::wording::{self, known};

#[derive(clap::Args)]
pub struct Args {
    /// Draw the sockets, switches, GPUs and links
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write a machine file, with which --machine replays this machine anywhere
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// The size of copy to show routes for
    #[arg(long, value_parser = arguments::size, default_value = "256MiB")]
    size: usize,
    #[command(flatten)]
    reach: Reach,
}

fn gpu_json(gpu: &Gpu) -> Value {
    let links: Vec<Value> = gpu.pcie_path().iter().map(|link| json!({ "id": link.id(), "generation": link.generation(), "width": link.width() })).collect();
    json!({
        "ordinal": gpu.ordinal(),
        "smi_index": gpu.smi_index(),
        "uuid": gpu.uuid().to_string(),
        "pci": gpu.pci().to_string(),
        "name": gpu.name(),
        "numa_node": gpu.numa_node(),
        "cpus": gpu.cpus(),
        "memory_bytes": gpu.memory_bytes(),
        "pcie_path": links,
        "nvswitch_links": gpu.nvswitch_links(),
    })
}

fn gpu_row(gpu: &Gpu) -> Vec<String> {
    let links: Vec<String> = gpu.pcie_path().iter().map(wording::pcie).collect();
    vec![
        gpu.ordinal().to_string(),
        known(gpu.smi_index()),
        wording::model(gpu).into(),
        gpu.pci().to_string(),
        known(gpu.numa_node()),
        links.join(" > "),
        gpu.uuid().to_string(),
    ]
}

/// A square table with a row and a column for each GPU.
fn matrix(count: usize, mut cell: impl FnMut(usize, usize) -> String) -> String {
    let names: Vec<String> = (0..count).map(|gpu| format!("GPU{gpu}")).collect();
    let header: Vec<&str> = [""].into_iter().chain(names.iter().map(String::as_str)).collect();
    let row = |from: usize| {
        [names[from].clone()]
            .into_iter()
            .chain((0..count).map(|to| if from == to { "X".into() } else { cell(from, to) }))
            .collect()
    };
    table(&header, (0..count).map(row))
}

/// Past eight GPUs the routes' names are cut, so that a row still fits a terminal.
fn routes(plans: &[Vec<Option<Plan>>]) -> String {
    let (is_crowded, mut key) = (plans.len() > 8, BTreeSet::new());
    let routes = matrix(plans.len(), |from, to| {
        let Some(plan) = &plans[from][to] else { return "none".into() };
        let (mut name, gbs) = (plan.route().name(), plan.predicted_gbs());
        if is_crowded {
            key.insert(format!("\n{}: {name}", &name[..2]));
            name = &name[..2];
        }
        format!("{name} {gbs:.*}", usize::from(gbs < 9.95))
    });
    routes + &String::from_iter(key)
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let ferry = args.reach.open(session.builder())?;
    let topology = ferry.topology();
    if let Some(path) = &args.save {
        write_file(
            path,
            topology
                .to_machine(
                    session.machine().map_or("saved from hardware", |machine| machine.name()),
                )
                .to_toml(),
        )?;
    }
    if let Some(path) = &args.svg {
        let mut provenance = session.provenance();
        if session.machine().is_some_and(|machine| !machine.assumptions().is_empty()) {
            provenance += " Partly assumed, as `gpuferry topo` lists.";
        }
        write_file(path, pictures::topology(topology, &provenance))?;
    }

    let count = topology.gpus().len();
    let plans: Vec<Vec<Option<Plan>>> = (0..count)
        .map(|from| (0..count).map(|to| ferry.plan(from, to, args.size).ok()).collect())
        .collect();
    let link = |from, to| topology.link(from, to).map(|link| link.to_string()).unwrap_or_default();
    let pair_json = |(from, to): (usize, usize)| {
        let plan = plans[from][to].as_ref();
        json!({
            "src": from,
            "dst": to,
            "link": link(from, to),
            "peer_access": topology.peer_access(from, to),
            "route": plan.map(|plan| plan.route().name()),
            "predicted_gbs": plan.map(Plan::predicted_gbs),
        })
    };
    let pairs = (0..count)
        .flat_map(|from| (0..count).map(move |to| (from, to)))
        .filter(|(from, to)| from != to);
    let json = json!({ "gpus": topology.gpus().iter().map(gpu_json).collect::<Value>(), "pairs": pairs.map(pair_json).collect::<Value>() });

    let mut text = table(
        &["GPU", "smi", "Name", "PCI", "NUMA", "PCIe, up to the host", "UUID"],
        topology.gpus().iter().map(gpu_row),
    );
    if count > 1 {
        let links = matrix(count, |from, to| {
            link(from, to) + if topology.peer_access(from, to) { "*" } else { "" }
        });
        text += &format!(
            "\n\nLinks (* the driver offers peer access)\n{links}\n\nRoute and predicted GB/s for {}, from row to column, before any probe\n{}",
            arguments::show_size(args.size),
            routes(&plans)
        );
    }
    session.report(json, text)
}
