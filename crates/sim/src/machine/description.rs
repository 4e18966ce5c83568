//! A machine's wiring, with the guesses that went into it.

use super::assumptions::Assumptions;
use super::wiring::Wiring;

/// The GPUs of a machine and how they are wired.
#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub(crate) wiring: Wiring,
    pub(super) assumptions: Assumptions,
}

impl Machine {
    /// What the machine is called.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// assert_eq!(Machine::preset("1xh100")?.name(), "1xh100");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn name(&self) -> &str {
        &self.wiring.name
    }

    /// What the description did not say and had to be assumed, a sentence each.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// let machine = Machine::parse("GPU0 CPU Affinity\nGPU0 X 0-7", &Hints::default())?;
    /// assert!(machine.assumptions().iter().any(|guess| guess.contains("--gpu")));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn assumptions(&self) -> &[String] {
        self.assumptions.sentences()
    }

    #[doc(hidden)]
    pub fn from_wiring(wiring: Wiring) -> Self {
        Self {
            wiring,
            assumptions: Assumptions::default(),
        }
    }

    #[doc(hidden)]
    pub fn wiring(&self) -> &Wiring {
        &self.wiring
    }
}
