//! Stamps the build for reports, and embeds the kernel's PTX. Needs no CUDA toolkit.

use std::env;
use std::path::Path;

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    println!(
        "cargo::rustc-env=GPUFERRY_BUILD={} {} {}",
        variable("CARGO_PKG_VERSION"),
        variable("TARGET"),
        variable("PROFILE")
    );

    const PTX: &str = "kernels/copy.ptx";
    println!("cargo::rerun-if-changed={PTX}");
    std::fs::copy(PTX, Path::new(&variable("OUT_DIR")).join("copy.ptx"))
        .expect("the PTX is part of the package");
}
