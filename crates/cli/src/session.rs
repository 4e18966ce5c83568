//! What every command shares.

use std::fmt::Display;

use gpuferry::sim::{Machine, Options, Simulator};

use crate::failure::Failure;

pub struct Session {
    simulator: Option<Simulator>,
    json: bool,
}

impl Session {
    pub fn new(preset: Option<&str>, json: bool) -> Result<Self, Failure> {
        let machine = preset.map(Machine::preset).transpose().map_err(Failure::usage)?;
        let options = Options::default().obey_environment();
        Ok(Self { simulator: machine.map(|it| Simulator::with_options(&it, &options)), json })
    }

    pub fn simulator(&self) -> Option<&Simulator> {
        self.simulator.as_ref()
    }

    pub fn report(&self, mut json: serde_json::Value, text: impl Display) -> Result<(), Failure> {
        json["source"] = if self.simulator.is_some() { "simulated" } else { "hardware" }.into();
        println!("{}", if self.json { json.to_string() } else { text.to_string() });
        Ok(())
    }
}
