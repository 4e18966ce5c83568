//! Starts the simulated machine as the environment describes it.

use std::io::Write;

use gpuferry_sim::raw::Variable;
use gpuferry_sim::{Hazard, Hints, Machine, Options, Schedule, Simulator};

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some()
}

/// A hazard is written the moment that it is found, so that it outlives a process that is killed.
/// The file is opened each time, since a program may close descriptors that it does not know.
fn report(hazard: &Hazard) {
    let Some(path) = std::env::var_os(Variable::HAZARDS) else {
        return;
    };
    let line = format!("process {}: {hazard}\n", std::process::id());
    let file = std::fs::OpenOptions::new().append(true).open(path);
    if file
        .and_then(|mut file| file.write_all(line.as_bytes()))
        .is_err()
    {
        _ = write!(std::io::stderr(), "hazard: {line}");
    }
}

fn simulator() -> Result<Simulator, Box<dyn std::error::Error>> {
    let description = std::env::var(Variable::MACHINE).map_err(|_| {
        format!(
            "{} is not set; start the program with `gpuferry standin`, and pass on its environment",
            Variable::MACHINE
        )
    })?;
    let machine = Machine::preset(&description)
        .or_else(|_| Machine::parse(&description, &Hints::default()))?;
    let mut options = Options::default()
        .obey_environment()
        .schedule(Schedule::Late)
        .on_hazard(report);
    if is_set(Variable::REAL_CLOCK) {
        options = options.real_clock();
    }
    if is_set(Variable::LENIENT) {
        options = options.lenient();
    }
    let simulator = Simulator::with_options(&machine, &options);
    for fault in std::env::var(Variable::FAULTS).unwrap_or_default().lines() {
        simulator.inject(fault.parse()?);
    }
    Ok(simulator)
}

/// Ends the process if there is no machine to be, since no error code could say why.
pub(crate) fn start() -> Simulator {
    simulator().unwrap_or_else(|error| {
        _ = writeln!(
            std::io::stderr(),
            "error: gpuferry's stand-in cannot start: {error}"
        );
        std::process::abort()
    })
}
