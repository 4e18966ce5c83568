//! The part of `gpuferry.nccl` that it shares with the `gpuferry` command.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use pyo3::prelude::*;

use crate::failure::Failure;

/// Makes this process the program, with `library` in NCCL's place. It returns only if that fails.
#[pyfunction]
pub fn exec_with_nccl(
    library: PathBuf,
    program: OsString,
    arguments: Vec<OsString>,
) -> PyResult<()> {
    let mut command = Command::new(program);
    gpuferry::nccl::preload(command.args(arguments), &library).map_err(Failure::from)?;
    Err(command.exec().into())
}
