//! Puts `libgpuferry_nccl.so` where maturin can take it into the wheel: in this crate's `OUT_DIR`.
//!
//! Cargo builds the library as a dependency, perhaps only after this script has run, so this makes a link to where it will be.

use std::path::PathBuf;

const LIBRARY: &str = "libgpuferry_nccl.so";

fn main() {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // That folder is PROFILE/build/CRATE/out, and dependencies are in PROFILE/deps.
    let (library, link) = (out.join("../../../deps").join(LIBRARY), out.join(LIBRARY));
    _ = std::fs::remove_file(&link);
    std::os::unix::fs::symlink(library, link).expect("OUT_DIR can be written");
    println!("cargo::rerun-if-changed=build.rs");
}
