//! Which worker a process is.

use std::collections::HashMap;

use super::error::counted;
use super::handover::Inherited;
use super::launcher::{self, Bindings};
use super::{PlacementError, Result};

pub(super) const MOST_WORKERS: usize = 1 << 16;

/// A process's environment.
pub(super) struct Vars(HashMap<String, String>);

impl Vars {
    pub fn of_this_process() -> Self {
        let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
        Self(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect())
    }

    /// Scripts often unset a variable by emptying it.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn parse<T>(&self, name: &str, read: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let junk = |value| {
            PlacementError::invalid(format!(
                "cannot make sense of {name}={value:?}; correct it or unset it, or give the rank explicitly"
            ))
        };
        self.get(name).map(|value| read(value).ok_or_else(|| junk(value))).transpose()
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, |value| value.parse().ok())
    }
}

/// A worker's place among the workers on its host.
#[derive(Clone, Debug)]
pub struct Rank {
    pub(super) local: usize,
    pub(super) workers: Option<usize>,
    pub(super) global: Option<usize>,
    pub(super) bindings: Bindings,
    /// What a parent has already chosen for this worker.
    pub(super) inherited: Option<Inherited>,
    /// [`launcher::signature`] of the environment that this was read from.
    pub(super) signature: Option<String>,
}

impl Rank {
    /// Worker `local` of this host, counting from 0, for launchers that export no rank.
    pub fn new(local: usize) -> Self {
        let bindings = Bindings::default();
        Self { local, workers: None, global: None, bindings, inherited: None, signature: None }
    }

    /// Says how many workers this host has, so that they can divide all of its cores.
    ///
    /// # Errors
    /// [`PlacementError::Invalid`] unless `workers` is from 1 to 65,536 and above the rank.
    pub fn of(self, workers: usize) -> Result<Self> {
        check_workers(workers)?;
        if self.local >= workers {
            return Err(PlacementError::invalid(format!(
                "there is no rank {} among {} on a host; ranks count from 0",
                self.local,
                counted(workers, "worker")
            )));
        }
        Ok(Self { workers: Some(workers), ..self })
    }

    /// What this process's launcher says: torchrun, Open MPI, MPICH, MVAPICH or SLURM, the first
    /// that has set its variables. A process with no launcher is the only worker.
    ///
    /// # Errors
    /// [`PlacementError::Invalid`] if the variables hold junk or contradict each other, or if they
    /// give a rank in the job but none within the host.
    pub fn from_env() -> Result<Self> {
        Self::read(&Vars::of_this_process())
    }

    /// [`Rank::from_env`] for these variables instead of the process's.
    ///
    /// # Errors
    /// As [`Rank::from_env`].
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        Self::read(&Vars(
            vars.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        ))
    }

    /// Worker `global` of a job in which worker `i` runs on `hosts[i]`. A host's workers need not
    /// be next to each other.
    ///
    /// # Errors
    /// [`PlacementError::Invalid`] if `hosts` has no name for `global`, or has an empty name.
    pub fn from_host_names(global: usize, hosts: &[impl AsRef<str>]) -> Result<Self> {
        let names: Vec<&str> = hosts.iter().map(|name| name.as_ref().trim()).collect();
        let unnamed = names.iter().position(|name| name.is_empty());
        if let Some(rank) = unnamed.or((global >= names.len()).then_some(global)) {
            return Err(PlacementError::invalid(format!(
                "the list of {} has none for rank {rank}; give one for each rank, from rank 0",
                counted(names.len(), "host name")
            )));
        }
        let here = |names_so_far: &[&str]| {
            names_so_far.iter().filter(|name| name.eq_ignore_ascii_case(names[global])).count()
        };
        Self { global: Some(global), ..Self::new(here(&names[..global])) }.of(here(&names))
    }

    /// Its number within its host.
    pub fn local(&self) -> usize {
        self.local
    }

    /// How many workers its host has, if that is known.
    pub fn workers(&self) -> Option<usize> {
        self.workers
    }

    /// Its number within the whole job, if that is known.
    pub fn global(&self) -> Option<usize> {
        self.global
    }

    fn read(vars: &Vars) -> Result<Self> {
        let rank = Self::inherit(vars)?.map_or_else(|| launcher::rank(vars), Ok)?;
        Ok(Self { signature: Some(launcher::signature(vars)), ..rank })
    }
}

pub(super) fn check_workers(workers: usize) -> Result<()> {
    if (1..=MOST_WORKERS).contains(&workers) {
        return Ok(());
    }
    Err(PlacementError::invalid(format!(
        "cannot place {workers} workers on a host; give from 1 to {MOST_WORKERS}"
    )))
}
