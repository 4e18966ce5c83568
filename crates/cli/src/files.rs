//! Writes a file in one step, so that a full disk or a kill leaves the old one as it was.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::failure::Failure;

/// Replaces the file at `path`, or the one that it links to.
pub fn write_file(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Failure> {
    replace(path, contents.as_ref()).map_err(|error| cannot_write(path, &error))
}

/// For a command that takes a while, to fail before it has done its work.
pub fn check_writable(path: &Path) -> Result<(), Failure> {
    if is_stream(path) {
        return Ok(());
    }
    replacement_for(path)
        .map(drop)
        .map_err(|error| cannot_write(path, &error))
}

fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::usage(format!(
        "cannot write {}: {error}; make room, or choose another path",
        path.display()
    ))
}

/// A pipe or a device, such as `/dev/stdout`, has no old contents and must not be replaced.
fn is_stream(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    if is_stream(path) {
        return std::fs::write(path, contents);
    }
    let (mut file, target) = replacement_for(path)?;
    file.as_file_mut().write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    Ok(())
}

/// An empty file beside the one to replace and with its permissions, and that one's real path.
fn replacement_for(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    // Opening the old file refuses a folder, and a file that its owner has made read-only.
    let old_permissions = match File::options().append(true).open(&target) {
        Ok(old) => Some(old.metadata()?.permissions()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let file = tempfile::Builder::new()
        .prefix(".gpuferry-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(target.parent().ok_or(io::ErrorKind::IsADirectory)?)?;
    if let Some(permissions) = old_permissions {
        file.as_file().set_permissions(permissions)?;
    }
    Ok((file, target))
}
