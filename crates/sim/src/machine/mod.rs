//! A machine's description, and the ways to come by one.

pub(crate) mod model;
mod presets;
pub(crate) mod wiring;

use wiring::Wiring;

/// The GPUs of a machine and how they are wired.
#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub(crate) wiring: Wiring,
    assumptions: Vec<String>,
}

/// Why a machine's description was refused.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MachineError {
    /// No preset has this name.
    #[error("there is no preset called {0:?}; the presets are {all}", all = Machine::presets().collect::<Vec<_>>().join(", "))]
    UnknownPreset(String),
}

impl Machine {
    /// One of the built-in machines.
    ///
    /// # Errors
    /// If `name` is not one of [`Machine::presets`].
    pub fn preset(name: &str) -> Result<Self, MachineError> {
        let wiring =
            presets::named(name).ok_or_else(|| MachineError::UnknownPreset(name.into()))?;
        Ok(Self::from_wiring(wiring))
    }

    /// The names of the built-in machines.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        presets::ALL.iter().map(|(name, _)| *name)
    }

    /// What the machine is called.
    pub fn name(&self) -> &str {
        &self.wiring.name
    }

    /// What the description did not say and had to be assumed, a sentence each.
    pub fn assumptions(&self) -> &[String] {
        &self.assumptions
    }

    #[doc(hidden)]
    pub fn from_wiring(wiring: Wiring) -> Self {
        Self { wiring, assumptions: Vec::new() }
    }

    #[doc(hidden)]
    pub fn wiring(&self) -> &Wiring {
        &self.wiring
    }
}
