//! Runs the command as a user does.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// The built command.
pub const GPUFERRY: &str = env!("CARGO_BIN_EXE_gpuferry");

/// Reads `line` as a shell would, if it had no quotes. Only its own variables are set.
pub fn command(line: &str) -> Command {
    let mut words = line.split(' ').filter(|word| !word.is_empty()).peekable();
    let mut command = Command::new(GPUFERRY);
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    while let Some((name, value)) = words.peek().and_then(|word| word.split_once('=')) {
        command.env(name, value);
        words.next();
    }
    command.args(words.map(|word| if word == "gpuferry" { GPUFERRY } else { word }));
    command
}

/// Standard output and standard error, given that it exits with `status`.
#[track_caller]
pub fn finish(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let (out, errors) = (text(output.stdout), text(output.stderr));
    assert_eq!(
        output.status.code(),
        Some(status),
        "{command:?}: {errors}{out}"
    );
    (out, errors)
}

/// The one object that it prints with `--json`, given that it exits with `status`.
#[track_caller]
pub fn finish_with_json(command: &mut Command, status: i32) -> Value {
    serde_json::from_str(&finish(command.arg("--json"), status).0).unwrap()
}

/// [`finish`], for a line.
#[track_caller]
pub fn outputs(line: &str, status: i32) -> (String, String) {
    finish(&mut command(line), status)
}

/// The JSON of a line that succeeds.
#[track_caller]
pub fn report(line: &str) -> Value {
    finish_with_json(&mut command(line), 0)
}

/// The items of a JSON array.
#[track_caller]
pub fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap()
}

/// A JSON string.
#[track_caller]
pub fn text(string: &Value) -> &str {
    string.as_str().unwrap()
}

/// A JSON number.
#[track_caller]
pub fn number(number: &Value) -> f64 {
    number.as_f64().unwrap()
}

/// A scratch folder in which commands run.
pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl Folder {
    /// One that holds `m.toml`, a machine file with these lines after its version.
    pub fn with_machine(lines: &str) -> Self {
        let folder = Self::default();
        folder.write("m.toml", &format!("format_version = 1\n{lines}"));
        folder
    }

    /// Where it is.
    pub fn path(&self) -> &std::path::Path {
        self.0.path()
    }

    /// Writes a file in it.
    pub fn write(&self, name: &str, contents: &str) {
        std::fs::write(self.0.path().join(name), contents).unwrap();
    }

    /// Reads a file in it.
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// [`command`], here. A last `< FILE` is its standard input.
    pub fn command(&self, line: &str) -> Command {
        let (line, input) = line
            .split_once(" < ")
            .map_or((line, None), |(a, b)| (a, Some(b)));
        let mut command = command(line);
        command.current_dir(&self.0);
        if let Some(name) = input {
            command.stdin(std::fs::File::open(self.0.path().join(name)).unwrap());
        }
        command
    }

    /// [`outputs`], here.
    #[track_caller]
    pub fn outputs(&self, line: &str, status: i32) -> (String, String) {
        finish(&mut self.command(line), status)
    }

    /// [`report`], here.
    #[track_caller]
    pub fn report(&self, line: &str) -> Value {
        finish_with_json(&mut self.command(line), 0)
    }
}
