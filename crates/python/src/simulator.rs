//! Simulated machines.

use std::fs::File;
use std::path::Path;

use gpuferry::sim::{self, Hints, Machine};
use pyo3::prelude::*;

use crate::blocking;
use crate::failure::{Failure, Outcome};
use crate::process::Guarded;

/// The names of the simulated machines that come with gpuferry.
#[pyfunction]
pub fn presets() -> Vec<&'static str> {
    Machine::presets().collect()
}

/// From a preset's name or a machine file's path.
pub fn open(machine: &Path, faults: &[String]) -> Outcome<sim::Simulator> {
    let name = machine.to_string_lossy();
    let machine = match Machine::preset(&name) {
        Ok(preset) => preset,
        Err(no_preset) => {
            let file = File::open(machine).map_err(|error| {
                Failure::argument(format!(
                    "cannot open the machine file: {error}; and {no_preset}"
                ))
            })?;
            Machine::read(file, &Hints::default())
                .map_err(|error| Failure::argument(format!("{name}: {error}")))?
        }
    };
    let simulator = sim::Simulator::new(&machine);
    for fault in faults {
        inject(&simulator, fault)?;
    }
    Ok(simulator)
}

fn inject(simulator: &sim::Simulator, fault: &str) -> Outcome<()> {
    let fault = fault
        .parse::<sim::Fault>()
        .map_err(|error| Failure::argument(error.to_string()))?;
    simulator.inject(fault);
    Ok(())
}

/// The machine behind a simulated Ferry.
#[pyclass(frozen, module = "gpuferry")]
pub struct Simulator(pub Guarded<sim::Simulator>);

#[pymethods]
impl Simulator {
    /// Its virtual clock, in seconds. No time on it is a measurement.
    #[getter]
    fn now(&self, py: Python) -> Outcome<f64> {
        blocking::queue(py, || Ok(self.0.now().as_secs_f64()))
    }

    /// The races, uses after free and deadlocks that it has found.
    #[getter]
    fn hazards(&self, py: Python) -> Outcome<Vec<String>> {
        blocking::queue(py, || {
            Ok(self.0.hazards().iter().map(ToString::to_string).collect())
        })
    }

    /// Adds a fault, spelled as for the command's `--fault`, such as "drop:direct:0-1".
    fn inject(&self, py: Python, fault: &str) -> Outcome<()> {
        blocking::queue(py, || inject(&self.0, fault))
    }

    /// Removes every fault, and lets hung work go on.
    fn repair(&self, py: Python) -> Outcome<()> {
        blocking::queue(py, || {
            self.0.repair();
            Ok(())
        })
    }
}
