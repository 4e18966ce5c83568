//! Finds the shared libraries that cargo builds with the command.

use std::path::PathBuf;

use crate::failure::Failure;

/// `what` names the library in the error.
pub fn library_beside_the_command(what: &str, file: &str) -> Result<PathBuf, Failure> {
    let this = std::env::current_exe()
        .map_err(|error| Failure::job(format!("cannot find this program's own path: {error}")))?;
    let library = this.with_file_name(file);
    // `cargo test` builds it only in `deps`, and leaves an older one beside the command.
    for place in [&this.with_file_name("deps").join(file), &library] {
        if place.is_file() {
            return Ok(place.clone());
        }
    }
    Err(Failure::job(format!(
        "{what} is not at {}; in gpuferry's checkout run `cargo build --release`, then use target/release/gpuferry, or copy target/release/{file} to that path",
        library.display()
    )))
}
