//! Copies between the two most distant GPUs by every route that is available, and checks every byte.

mod common;

use gpuferry::diagnostics::Trial;
use gpuferry::{Error, Priority, Route};

const BYTES: usize = 256 << 20;

fn main() -> common::Outcome {
    let (ferry, from, to) = common::open()?;
    // Nothing else is running, so no copy needs to give way, and the driver's stays one call.
    let ferry = ferry.with_priority(Priority::Urgent);
    let link = ferry.topology().link(from, to).expect("they are two GPUs");
    println!(
        "\n{} MiB from GPU {from} to GPU {to} (link: {link})\n",
        BYTES >> 20
    );

    // The driver's own copy goes first: once peer access is enabled, it takes the peer link.
    let others = Route::ALL
        .iter()
        .copied()
        .filter(|&route| route != Route::Driver);
    for route in [Route::Driver].into_iter().chain(others) {
        match Trial::new(from, to, BYTES).run(&ferry.with_route(route)) {
            Ok(measured) if measured.verified => {
                println!(
                    "{route:>9}  {:6.1} GB/s, every byte checked",
                    measured.gbs()
                )
            }
            Ok(_) => return Err(format!("{route} delivered wrong bytes").into()),
            Err(Error::NoRoute { .. }) => println!("{route:>9}  not available"),
            Err(error) => return Err(error.into()),
        }
    }
    println!("\nThe choice is {}", ferry.prepare(from, to, BYTES)?);
    Ok(())
}
