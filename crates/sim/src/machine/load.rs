//! The public ways to load and save a machine.

use std::io::Read;
use std::sync::Arc;

use super::description::Machine;
use super::error::MachineError;
use super::hints::Hints;
use super::{file, import, limits, presets};

impl Machine {
    /// One of the built-in machines.
    ///
    /// # Errors
    /// If `name` is not one of [`Machine::presets`].
    ///
    /// # Examples
    /// ```
    /// # use gpuferry_sim::*;
    /// assert_eq!(Machine::preset("dgx1-v100")?.name(), "dgx1-v100");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn preset(name: &str) -> Result<Self, MachineError> {
        let wiring =
            presets::named(name).ok_or_else(|| MachineError::UnknownPreset(name.into()))?;
        Ok(Self::from_wiring(wiring))
    }

    /// The names of the built-in machines.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// assert!(Machine::presets().any(|name| name == "hgx-8xh100"));
    /// ```
    pub fn presets() -> impl Iterator<Item = &'static str> {
        presets::names()
    }

    /// Reads the output of `nvidia-smi topo -m`, an NCCL topology file or a machine file, telling
    /// them apart by content. The text may be part of a log or a bug report.
    ///
    /// # Errors
    /// If the text is none of those, is cut short, contradicts itself or passes a limit (4 MiB,
    /// 256 GPUs, XML 64 levels deep), or if a hint is not valid.
    ///
    /// # Examples
    /// ```
    /// # use gpuferry_sim::*;
    /// let paste = "GPU0 GPU1 CPU Affinity\nGPU0 X PHB 0-7\nGPU1 PHB X 0-7";
    /// let machine = Machine::parse(paste, &Hints::default().gpu("l4"))?;
    /// assert!(machine.name().starts_with("2xl4"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn parse(text: &str, hints: &Hints) -> Result<Self, MachineError> {
        let hints = hints.checked()?;
        limits::check_size(text.len())?;
        let mut machine = import::any_format(text, &hints)?;
        hints.apply(&mut machine);
        Ok(machine)
    }

    /// [`Machine::parse`] for a file or a pipe in UTF-8, or in UTF-16 with a byte-order mark.
    /// It stops reading one byte past the size limit.
    ///
    /// # Errors
    /// If reading fails, and as [`Machine::parse`].
    ///
    /// # Examples
    /// ```
    /// # use gpuferry_sim::*;
    /// let file = "format_version = 1\nname = 'lab'\n[[gpu]]\nmodel = 'a30'";
    /// assert_eq!(Machine::read(file.as_bytes(), &Hints::default())?.name(), "lab");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read(reader: impl Read, hints: &Hints) -> Result<Self, MachineError> {
        // A mistyped hint should not wait for the end of standard input.
        hints.checked()?;
        let mut bytes = Vec::new();
        (reader
            .take(limits::BYTES as u64 + 1)
            .read_to_end(&mut bytes))
        .map_err(|error| MachineError::Unreadable(Arc::new(error)))?;
        limits::check_size(bytes.len())?;
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0, hints)
    }

    /// The same machine with other GPUs, PCIe links or peer access. Where a hint cannot be
    /// followed to the letter, [`Machine::assumptions`] says what was done.
    ///
    /// # Errors
    /// If a hint is not valid.
    ///
    /// # Examples
    /// ```
    /// # use gpuferry_sim::*;
    /// let machine = Machine::preset("1xh100")?.with_hints(&Hints::default().gpu("b200"))?;
    /// assert!(machine.assumptions()[0].contains("b200"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_hints(mut self, hints: &Hints) -> Result<Self, MachineError> {
        hints.checked()?.apply(&mut self);
        Ok(self)
    }

    /// The machine file that [`Machine::parse`] reads back as this machine. What was assumed is
    /// written as fact.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// let machine = Machine::preset("2x3090-nvlink")?;
    /// assert_eq!(Machine::parse(&machine.to_toml(), &Hints::default())?, machine);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn to_toml(&self) -> String {
        file::write(&self.wiring)
    }
}
