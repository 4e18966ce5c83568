//! `gpuferry plan`.

use crate::arguments::{self, Trip};
use crate::failure::Failure;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    trip: Trip,
    /// Probe the route first, which creates contexts and sends test bytes
    #[arg(long)]
    probe: bool,
}

pub fn run(Args { trip, probe }: &Args, session: &Session) -> Result<(), Failure> {
    if trip.is_broadcast() {
        return Err(Failure::usage("plan takes one destination; `copy` explains a broadcast"));
    }
    let ferry = trip.open(session.builder())?;
    let (src, dst) = arguments::ends(ferry.topology(), &trip.src, &trip.dst)?;
    let plan =
        if *probe { ferry.prepare(src, dst, trip.size) } else { ferry.plan(src, dst, trip.size) }?;
    let caveat = if *probe {
        ""
    } else {
        "\nNothing was probed; a copy probes its route first, as --probe does."
    };
    let mut json = arguments::plan_json(&plan);
    json["bytes"] = trip.size.into();
    session.report(
        json,
        format_args!("{} from {src} to {dst}\n{plan}{caveat}", arguments::show_size(trip.size)),
    )
}
