//! The `gpuferry` command.

mod commands {
    pub mod place;
    pub mod run;
}
mod failure;
mod session;
mod table;

use clap::Parser;

#[derive(Parser)]
struct Cli {
    #[arg(long, global = true)]
    machine: Option<String>,
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give each worker a GPU and cores
    Place(commands::place::Args),
    /// Start a command with its own rank's GPU and cores
    Run(commands::run::Args),
}

fn main() {
    let cli = Cli::parse();
    let result = session::Session::new(cli.machine.as_deref(), cli.json).and_then(|session| {
        match &cli.command {
            Command::Place(args) => commands::place::run(args, &session),
            Command::Run(args) => commands::run::run(args, &session),
        }
    });
    if let Err(failure) = result {
        eprintln!("error: {}", failure.message);
        std::process::exit(failure.status);
    }
}
