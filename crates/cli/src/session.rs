//! What every command shares: the machine, and how results are printed.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use gpuferry::sim::raw::Variable;
use gpuferry::sim::{self, Fault, Hints, Machine, PeerAccess, Simulator};
use gpuferry::{Builder, Ferry};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tracing_subscriber::filter::LevelFilter;

use crate::failure::Failure;

#[derive(clap::Args)]
#[command(next_help_heading = "For every command")]
pub struct Options {
    /// Run on a simulated machine: a preset, or a file (`-` for standard input) that holds
    /// `nvidia-smi topo -m` text, NCCL topology XML or a machine file
    #[arg(long, global = true, value_name = "M")]
    machine: Option<PathBuf>,
    /// The simulated GPUs' model, such as rtx3090 or h100
    #[arg(long, global = true, value_name = "MODEL")]
    gpu: Option<String>,
    /// The simulated PCIe generation
    #[arg(long, global = true, value_name = "GEN")]
    pcie: Option<u32>,
    /// Which simulated pairs have peer access: all, nvlink or none
    #[arg(long, global = true, value_name = "WHICH")]
    p2p: Option<PeerAccess>,
    /// Make the simulated machine misbehave, as in drop:direct:0-1 or rate:host=9.9. Repeatable
    #[arg(long, global = true, value_name = "ACTION:TARGET[:A-B][=VALUE]", value_parser = spelled)]
    fault: Vec<(String, Fault)>,
    /// The deadline of every wait [default: 30]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Print one JSON object and nothing else on standard output
    #[arg(long, global = true)]
    json: bool,
    /// Log the routes chosen to standard error; twice, every copy
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

fn spelled(text: &str) -> Result<(String, Fault), sim::ParseFaultError> {
    Ok((text.into(), text.parse()?))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|time| !time.is_zero())
        .ok_or("give a positive number of seconds")
}

/// A reader that has gone away, as `head` does, has all that it wanted.
fn print(text: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::job(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Names come from files and the environment, and must not be able to steer a terminal.
pub fn printable(text: &str) -> String {
    let escape = |letter: char| match letter {
        '\n' => letter.into(),
        _ if letter.is_control() => letter.escape_default().to_string(),
        _ => letter.into(),
    };
    text.chars().map(escape).collect()
}

/// Ends on arguments that could not be read. A script that asked for JSON still gets its object.
pub fn refuse(refusal: &clap::Error) -> ! {
    let is_given = |flag: &str| {
        let mut ours = std::env::args_os().take_while(|word| word != "--");
        ours.any(|word| word.to_string_lossy().split('=').next() == Some(flag))
    };
    if refusal.use_stderr() && is_given("--json") {
        let text = refusal.to_string();
        let cause = text.trim_start_matches("error: ").split("\n\n").next();
        _ = print(json!({ "source": source(is_given("--machine")), "error": cause }));
    }
    refusal.exit()
}

fn source(is_simulated: bool) -> &'static str {
    if is_simulated {
        "simulated"
    } else {
        "hardware"
    }
}

/// Whether what looks like NVIDIA's driver is the stand-in.
fn is_on_the_standin() -> bool {
    std::env::var_os(Variable::MACHINE).is_some()
}

/// Drawn on standard error, and only if that is a terminal.
pub fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}")
        .expect("the template is valid");
    ProgressBar::new(steps as u64)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

/// For the library's calls that report the steps done and their total.
pub fn show_progress() -> impl FnMut(usize, usize) {
    let bar = progress_bar(0);
    move |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    }
}

impl Options {
    fn source(&self) -> &'static str {
        source(self.machine.is_some())
    }

    pub fn fail(&self, failure: &Failure) -> ExitCode {
        let mut message = failure.message.clone();
        if failure.has_no_gpu && self.machine.is_none() {
            message += "\nTo use a simulated machine instead, give --machine, such as --machine dual-socket-8x3090.";
        }
        _ = writeln!(io::stderr(), "error: {}", printable(&message));
        if self.json && !failure.is_reported {
            _ = print(json!({ "source": self.source(), "error": message }));
        }
        ExitCode::from(failure.status)
    }

    fn machine(&self) -> Result<Option<Machine>, Failure> {
        let Some(path) = &self.machine else {
            let simulates = self.gpu.is_some()
                || self.pcie.is_some()
                || self.p2p.is_some()
                || !self.fault.is_empty();
            return if simulates {
                Err(Failure::usage(
                    "--gpu, --pcie, --p2p and --fault are for a simulated machine; give --machine too",
                ))
            } else {
                Ok(None)
            };
        };
        let hints = self
            .gpu
            .iter()
            .fold(Hints::default(), |hints, model| hints.gpu(model));
        let hints = self.p2p.into_iter().fold(
            self.pcie.into_iter().fold(hints, Hints::pcie),
            Hints::peer_access,
        );
        let machine = match Machine::preset(&path.to_string_lossy()) {
            Ok(preset) => preset.with_hints(&hints),
            Err(_) if path.as_os_str() == "-" => Machine::read(io::stdin().lock(), &hints),
            Err(no_preset) => Machine::read(
                File::open(path).map_err(|error| {
                    Failure::usage(format!(
                        "cannot open {}: {error}; and {no_preset}",
                        path.display()
                    ))
                })?,
                &hints,
            ),
        };
        let name = if path.as_os_str() == "-" {
            Path::new("standard input")
        } else {
            path
        };
        machine
            .map(Some)
            .map_err(|error| Failure::usage(format!("{}: {error}", name.display())))
    }
}

pub struct Session<'a> {
    options: &'a Options,
    simulated: Option<(Machine, Simulator)>,
}

impl<'a> Session<'a> {
    pub fn new(options: &'a Options) -> Result<Self, Failure> {
        let level = [LevelFilter::WARN, LevelFilter::INFO]
            .get(usize::from(options.verbose))
            .copied()
            .unwrap_or(LevelFilter::DEBUG);
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_target(false)
            .without_time()
            .with_writer(io::stderr)
            .log_internal_errors(false)
            .init();
        let simulated = options.machine()?.map(|machine| {
            let simulator =
                Simulator::with_options(&machine, &sim::Options::default().obey_environment());
            (machine, simulator)
        });
        if let Some((_, simulator)) = &simulated {
            for (text, fault) in &options.fault {
                let count = simulator.usage().sent_bytes.len();
                if let Some(gpu) = fault.gpus().find(|&gpu| gpu >= count) {
                    return Err(Failure::usage(format!(
                        "--fault {text} names GPU {gpu}, and there are {count}; use ordinals from 0"
                    )));
                }
                simulator.inject(fault.clone());
            }
        }
        Ok(Self { options, simulated })
    }

    pub fn simulator(&self) -> Option<&Simulator> {
        self.simulated.as_ref().map(|(_, simulator)| simulator)
    }

    pub fn machine(&self) -> Option<&Machine> {
        self.simulated.as_ref().map(|(machine, _)| machine)
    }

    /// Whether a fault has taken this part out of the simulated machine.
    pub fn is_missing(&self, part: sim::Part) -> bool {
        self.simulator()
            .is_some_and(|simulator| simulator.driver().is_missing(part))
    }

    /// Each fault, as `--fault` spelled it.
    pub fn fault_texts(&self) -> impl Iterator<Item = &str> {
        self.options.fault.iter().map(|(text, _)| text.as_str())
    }

    /// The flags, other than `--machine`, with which a child runs on the same machine.
    pub fn flags_for_a_child(&self) -> impl Iterator<Item = String> {
        let timeout = self
            .options
            .timeout
            .map(|timeout| format!("--timeout={}", timeout.as_secs_f64()));
        self.fault_texts()
            .map(|text| format!("--fault={text}"))
            .chain(timeout)
    }

    pub fn builder(&self) -> Builder {
        let builder = self
            .options
            .timeout
            .into_iter()
            .fold(Ferry::builder(), Builder::timeout);
        self.simulator()
            .into_iter()
            .fold(builder, Builder::simulator)
    }

    /// Hides the library's warnings, for a command whose own report says the same.
    pub fn quietly<T>(&self, work: impl FnOnce() -> T) -> T {
        use tracing_subscriber::util::SubscriberInitExt;
        let _quiet = (self.options.verbose == 0).then(|| {
            tracing_subscriber::fmt()
                .with_max_level(LevelFilter::OFF)
                .set_default()
        });
        work()
    }

    /// Says where figures come from.
    pub fn provenance(&self) -> String {
        match self.machine() {
            Some(machine) => {
                format!(
                    "Simulated: {}. Speeds are a model's, not measurements.",
                    machine.name()
                )
            }
            None if is_on_the_standin() => {
                "Stand-in: simulated GPUs behind the real back end. Speeds are not measurements."
                    .into()
            }
            None => "Hardware: the GPUs of this machine.".into(),
        }
    }

    /// Adds the simulator's hazards to a report, if there is a simulator. Says whether there are none.
    pub fn add_hazards(&self, json: &mut Value, text: &mut String) -> bool {
        let Some(simulator) = self.simulator() else {
            return true;
        };
        let hazards = simulator.hazards();
        json["hazards"] = hazards.len().into();
        for hazard in &hazards {
            *text += &format!("\nHazard: {hazard}");
        }
        hazards.is_empty()
    }

    /// Prints a command's result in the form that was asked for.
    pub fn report(&self, mut json: Value, text: impl Display) -> Result<(), Failure> {
        let assumptions = self.machine().map_or(&[][..], Machine::assumptions);
        if self.options.json {
            json["source"] = self.options.source().into();
            if self.machine().is_none() && is_on_the_standin() {
                json["standin"] = true.into();
            }
            json["assumptions"] = assumptions.into();
            return print(json);
        }
        let assumed: String = assumptions
            .iter()
            .map(|assumption| format!("\nAssumed: {assumption}"))
            .collect();
        print(printable(
            format!("{}{assumed}\n\n{text}", self.provenance()).trim_end(),
        ))
    }
}
