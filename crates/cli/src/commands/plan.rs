//! `gpuferry plan`.

use gpuferry::diagnostics::Trial;

use crate::arguments::{self, Shape, Trip};
use crate::failure::Failure;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    trip: Trip,
    #[command(flatten)]
    shape: Shape,
    /// Probe the route first, which creates contexts and sends test bytes
    #[arg(long)]
    probe: bool,
    /// Print the program: the waits, moves and records that each chunk takes
    #[arg(long)]
    steps: bool,
}

pub fn run(
    Args {
        trip,
        shape,
        probe,
        steps,
    }: &Args,
    session: &Session,
) -> Result<(), Failure> {
    if trip.is_broadcast() {
        return Err(Failure::usage(
            "plan takes one destination; `copy` explains a broadcast",
        ));
    }
    let ferry = trip.open(session.builder())?;
    let (src, dst) = arguments::ends(ferry.topology(), &trip.src, &trip.dst)?;
    let trial = shape.apply(Trial::new(src, dst, trip.size));
    let plan = if *probe {
        trial.prepare(&ferry)
    } else {
        trial.plan(&ferry)
    }?;
    let caveat = if *probe {
        ""
    } else {
        "\nNothing was probed; a copy probes its route first, as --probe does."
    };
    let mut json = arguments::plan_json(&plan);
    json["bytes"] = trip.size.into();
    let mut text = format!(
        "{}{} from {src} to {dst}\n{plan}{caveat}",
        arguments::show_size(trip.size),
        shape.describe(trip.size)
    );
    if *steps {
        json["steps"] = plan.steps().lines().collect();
        text = format!("{text}\n\n{}", plan.steps());
    }
    session.report(json, text)
}
