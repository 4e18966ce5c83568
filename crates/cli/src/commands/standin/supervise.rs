//! Waits for a command and for all that it starts, and prints their hazards as they come.
//!
//! The hazards are printed here because a program may redirect its own standard error, as pytest
//! does.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const TICK: Duration = Duration::from_millis(10);
/// How long processes may outlive the command before the user is told what the wait is for.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// The file to which the stand-in appends hazards, a line each.
struct Hazards {
    file: BufReader<File>,
    /// What has been read of a line that is still being written.
    line: Vec<u8>,
    count: usize,
}

impl Hazards {
    fn print_new(&mut self) -> io::Result<()> {
        while self.file.read_until(b'\n', &mut self.line)? > 0 && self.line.ends_with(b"\n") {
            _ = write!(
                io::stderr(),
                "hazard: {}",
                String::from_utf8_lossy(&self.line)
            );
            self.line.clear();
            self.count += 1;
        }
        Ok(())
    }
}

/// Collects the processes that have ended, and says whether any is left.
fn reap(command: Pid, status: &mut Option<ExitStatus>) -> io::Result<bool> {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, ended))) if pid == command => {
                *status = Some(ExitStatus::from_raw(ended.as_raw()));
            }
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => return Ok(true),
            Err(Errno::CHILD) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
}

fn forward(signal: i32, command: Pid) {
    if signal == SIGTERM {
        _ = process::kill_process(command, Signal::TERM);
    } else if !io::stdin().is_terminal() && !io::stderr().is_terminal() {
        // A terminal interrupts the command by itself, and a second interrupt would cut short
        // its cleaning up.
        _ = process::kill_process(command, Signal::INT);
    }
}

/// Returns how the command ended, and how many hazards there were.
pub fn run(command: &mut Command, hazards: &Path) -> io::Result<(ExitStatus, usize)> {
    let mut hazards = Hazards {
        file: BufReader::new(File::open(hazards)?),
        line: Vec::new(),
        count: 0,
    };
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    // A process whose parent ends then becomes this one's child, and can be waited for.
    process::set_child_subreaper(Some(process::getpid()))?;
    let pid = Pid::from_child(&command.spawn()?);

    let mut status = None;
    let mut is_interrupted = false;
    let mut last_seen_running = Some(Instant::now());
    loop {
        let is_any_left = reap(pid, &mut status)?;
        hazards.print_new()?;
        for signal in signals.pending() {
            is_interrupted = true;
            if status.is_none() {
                forward(signal, pid);
            }
        }
        match status {
            Some(status) if !is_any_left || is_interrupted => return Ok((status, hazards.count)),
            Some(_) => {
                if last_seen_running
                    .take_if(|then| then.elapsed() > QUIET_WAIT)
                    .is_some()
                {
                    _ = writeln!(
                        io::stderr(),
                        "note: waiting for processes that the command left running; interrupt to stop waiting"
                    );
                }
            }
            None => last_seen_running = Some(Instant::now()),
        }
        std::thread::sleep(TICK);
    }
}
