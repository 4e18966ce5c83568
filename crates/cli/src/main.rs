//! The `gpuferry` command.

mod arguments;
mod child;
mod commands;
mod failure;
mod files;
mod libraries;
mod pictures;
mod session;
mod table;
mod wording;

use std::process::ExitCode;

use clap::Parser;

use commands::{
    bench, collective, copy, doctor, nccl, place, plan, run, selftest, standin, topo, tune,
};
use session::Session;

/// Shows how GPUs are wired, and plans, checks and times copies between them
#[derive(Parser)]
#[command(name = "gpuferry", version = gpuferry::diagnostics::BUILD, after_help = arguments::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: session::Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the GPUs, their links, and the route between each pair
    Topo(topo::Args),
    /// Explain the choice of route, and copy nothing
    Plan(plan::Args),
    /// Copy random bytes, check every one, and time a warm copy
    Copy(copy::Args),
    /// Run an all-reduce or the like, check every bit, and time it
    Collective(collective::Args),
    /// Run the conformance suite on the GPUs at hand
    Selftest(selftest::Args),
    /// Probe every pair, and name faults with their remedies
    Doctor,
    /// Compare every route with plain driver calls
    Bench(bench::Args),
    /// Measure the routes, and write a profile for the planner
    Tune(tune::Args),
    /// Give each worker a GPU and cores
    Place(place::Args),
    /// Start a command with its own rank's GPU and cores
    Run(run::Args),
    /// Start a program that was written for NCCL, with gpuferry in NCCL's place
    Nccl(nccl::Args),
    /// Run any program on a simulated machine, in place of NVIDIA's libraries
    Standin(standin::Args),
}

fn main() -> ExitCode {
    let Cli { command, options } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(refusal) => session::refuse(&refusal),
    };
    let session = match Session::new(&options) {
        Ok(session) => session,
        Err(failure) => return options.fail(&failure),
    };
    let outcome = match &command {
        Command::Topo(args) => topo::run(args, &session),
        Command::Plan(args) => plan::run(args, &session),
        Command::Copy(args) => copy::run(args, &session),
        Command::Collective(args) => collective::run(args, &session),
        Command::Selftest(args) => selftest::run(args, &session),
        Command::Doctor => doctor::run(&session),
        Command::Bench(args) => bench::run(args, &session),
        Command::Tune(args) => tune::run(args, &session),
        Command::Place(args) => place::run(args, &session),
        Command::Run(args) => run::run(args, &session),
        Command::Nccl(args) => nccl::run(args, &session),
        Command::Standin(args) => match standin::run(args, &session) {
            Ok(status) => return status,
            Err(failure) => Err(failure),
        },
    };
    outcome.map_or_else(|failure| options.fail(&failure), |()| ExitCode::SUCCESS)
}
