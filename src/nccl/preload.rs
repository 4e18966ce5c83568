//! The environment in which a program finds `libgpuferry_nccl.so` in place of NVIDIA's NCCL.

use std::ffi::{OsStr, OsString};
use std::fs::DirBuilder;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Error, Result};

/// The file that cargo builds from the crate `gpuferry-nccl`.
pub const LIBRARY_FILE: &str = "libgpuferry_nccl.so";
/// cudarc asks for this name. Every other client asks for `libnccl.so.2`, which is the library's soname.
const UNVERSIONED: &str = "libnccl.so";

/// The dynamic loader splits its lists at these, and has no way to quote them.
fn has_any_of(path: &Path, separators: &[char]) -> bool {
    path.to_string_lossy().contains(separators)
}

/// A folder in which the library goes by the name [`UNVERSIONED`]. It must outlast this process, which becomes the program.
fn folder_with_a_link(library: &Path) -> io::Result<PathBuf> {
    let link_in = |folder: PathBuf, may_exist| {
        if !folder.is_absolute() || has_any_of(&folder, &[':', ';']) {
            return Err(io::Error::other("the dynamic loader cannot take its path"));
        }
        (DirBuilder::new().recursive(may_exist).mode(0o700)).create(&folder)?;
        let link = folder.join(UNVERSIONED);
        match symlink(library, &link) {
            Err(error) if link.read_link().ok().as_deref() != Some(library) => Err(error),
            _ => Ok(folder),
        }
    };
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(library);
    let cached = (cache.unwrap_or_default()).join(format!("gpuferry/nccl-{hash:016x}"));
    let temporary = std::env::temp_dir().join(format!("gpuferry-nccl-{:016x}", fastrand::u64(..)));
    link_in(cached, true).or_else(|_| link_in(temporary, false))
}

/// Puts `entry` first in a list that the command has been given, or else would inherit.
fn prepend(command: &mut Command, variable: &str, entry: &Path) {
    let given = command.get_envs().find(|(name, _)| *name == variable);
    let earlier = given.map_or_else(
        || std::env::var_os(variable),
        |(_, value)| value.map(OsStr::to_owned),
    );
    let mut list = OsString::from(entry);
    if let Some(earlier) = earlier.filter(|earlier| !earlier.is_empty()) {
        list.extend([":".into(), earlier]);
    }
    command.env(variable, list);
}

/// Makes `command`, and its children, load `library` wherever they would load NVIDIA's NCCL. It leaves a symbolic link
/// under `gpuferry` in the user's cache folder, or else in a temporary folder.
///
/// ```no_run
/// let mut command = std::process::Command::new("torchrun");
/// gpuferry::nccl::preload(command.arg("train.py"), "target/release/libgpuferry_nccl.so".as_ref())?;
/// command.status()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// [`Error::Unavailable`] if there is no such file, or the link cannot be made.
pub fn preload(command: &mut Command, library: &Path) -> Result<()> {
    let library = library.canonicalize().map_err(|error| {
        let path = library.display();
        Error::unavailable(format!("cannot find {path}: {error}; check the path"))
    })?;
    let folder = folder_with_a_link(&library).map_err(|error| {
        Error::unavailable(format!(
            "cannot make a folder for a link to {LIBRARY_FILE}: {error}; check XDG_CACHE_HOME and TMPDIR"
        ))
    })?;
    prepend(command, "LD_LIBRARY_PATH", &folder);
    // Only a preloaded library comes before PyTorch's own search path.
    match has_any_of(&library, &[' ', ':']) {
        true => prepend(command, "LD_PRELOAD", Path::new(UNVERSIONED)),
        false => prepend(command, "LD_PRELOAD", &library),
    }
    // These would otherwise open whatever file the user's environment names.
    command.envs(["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"].map(|name| (name, &library)));
    Ok(())
}
