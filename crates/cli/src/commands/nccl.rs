//! `gpuferry nccl`: becomes a command that finds gpuferry in place of NVIDIA's NCCL.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpuferry::nccl::{LIBRARY_FILE, preload};

use crate::failure::Failure;
use crate::libraries::library_beside_the_command;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments, passed on as they are
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if it fails.
pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if session.machine().is_some() {
        return Err(Failure::usage(
            "the command would not see that machine; use `gpuferry standin --machine M -- gpuferry nccl -- COMMAND`",
        ));
    }
    let (program, arguments) = args
        .command
        .split_first()
        .ok_or_else(|| Failure::usage("give a command after --"))?;
    let library = library_beside_the_command("the library for NCCL's programs", LIBRARY_FILE)
        .map_err(|missing| {
            Failure::job(format!(
                "{}. gpuferry's Python wheel has it too: install that, and use `python -m gpuferry.nccl -- COMMAND`",
                missing.message
            ))
        })?;
    let mut command = Command::new(program);
    preload(command.args(arguments), &library)?;
    Err(Failure::cannot_run(program, &command.exec()))
}
