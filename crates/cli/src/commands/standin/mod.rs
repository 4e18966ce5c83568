//! `gpuferry standin`: runs any program on a simulated machine, in place of NVIDIA's libraries.

mod supervise;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use gpuferry::sim::Part;
use gpuferry::sim::raw::{STANDIN_FILE, STANDIN_NAMES, Variable};
use tempfile::TempDir;

use crate::failure::Failure;
use crate::libraries::library_beside_the_command;
use crate::session::{Session, printable};

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments, passed on as they are
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A folder in which the library goes by NVIDIA's names, with an empty file for hazards.
fn make_folder(library: &Path, session: &Session) -> io::Result<(TempDir, PathBuf)> {
    let folder = TempDir::with_prefix("gpuferry-standin-")?;
    for name in STANDIN_NAMES {
        let path = folder.path().join(name);
        let is_missing = |part, prefix| name.starts_with(prefix) && session.is_missing(part);
        if is_missing(Part::Nccl, "libnccl") || is_missing(Part::Nvml, "libnvidia-ml") {
            // An empty file cannot be loaded, and hides any real library behind it.
            File::create(path)?;
        } else {
            std::os::unix::fs::symlink(library, path)?;
        }
    }
    let hazards = folder.path().join("hazards");
    File::create(&hazards)?;
    Ok((folder, hazards))
}

fn search_path(folder: &Path) -> OsString {
    let mut path = OsString::from(folder);
    if let Some(inherited) = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
        path.push(":");
        path.push(inherited);
    }
    path
}

/// Gives the command's own exit status, unless there were hazards.
pub fn run(args: &Args, session: &Session) -> Result<ExitCode, Failure> {
    let machine = session.machine().ok_or_else(|| {
        Failure::usage("give --machine before the command, such as --machine dual-socket-8x3090")
    })?;
    let (program, arguments) = args
        .command
        .split_first()
        .ok_or_else(|| Failure::usage("give a command after --"))?;
    let library = library_beside_the_command("the stand-in library", STANDIN_FILE)?;
    let (folder, hazards) = make_folder(&library, session).map_err(|error| {
        Failure::job(format!(
            "cannot make a temporary folder: {error}; check TMPDIR"
        ))
    })?;

    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("LD_LIBRARY_PATH", search_path(folder.path()))
        .env(Variable::MACHINE, machine.to_toml())
        .env(
            Variable::FAULTS,
            session.fault_texts().collect::<Vec<_>>().join("\n"),
        )
        .env(Variable::HAZARDS, &hazards)
        .env(Variable::LENIENT, "1")
        .env(Variable::NCCL_INTERFACE, "lo")
        .env_remove("GPUFERRY_NCCL_LIBRARY");
    let note = format!(
        "note: the GPUs are a simulated {}; kernels do nothing, and no speed is a measurement",
        machine.name()
    );
    _ = writeln!(io::stderr(), "{}", printable(&note));
    let (status, count) = supervise::run(&mut command, &hazards)
        .map_err(|error| Failure::cannot_run(program, &error))?;

    if count > 0 {
        let hazards = if count == 1 {
            "1 hazard".into()
        } else {
            format!("{count} hazards")
        };
        let ending = match status.signal() {
            Some(signal) => format!("signal {signal}"),
            None => format!("status {}", status.code().unwrap_or(1)),
        };
        // Standard output is the command's, so no JSON is added to it.
        Failure::unless(
            false,
            format!("the stand-in found {hazards}; the command ended with {ending}"),
        )?;
    }
    // As a shell reports a command that a signal ended.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.unwrap_or(1) as u8))
}
