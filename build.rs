//! Stamps the build for reports, and embeds the kernels' PTX. Needs no CUDA toolkit.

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

    for name in [
        "checksum.ptx",
        "convert.ptx",
        "copy.ptx",
        "rank.ptx",
        "reduce.ptx",
    ] {
        println!("cargo::rerun-if-changed=kernels/{name}");
        std::fs::copy(
            Path::new("kernels").join(name),
            Path::new(&variable("OUT_DIR")).join(name),
        )
        .expect("the PTX is part of the package");
    }
}
