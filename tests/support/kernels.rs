//! Compiles a kernel's own source as C, with the compiler that links Rust.

use std::process::Command;

/// A GPU converts with instructions of its own, for which the compiler's `_Float16` stands here.
const CONVERSIONS: &str = r#"
union Single { unsigned bits; float value; };
union Double { unsigned long long bits; double value; };
union Half { unsigned short bits; _Float16 value; };
static float as_float(unsigned bits) { return (union Single){.bits = bits}.value; }
static unsigned as_bits(float value) { return (union Single){.value = value}.bits; }
static double as_double(unsigned long long bits) { return (union Double){.bits = bits}.value; }
static unsigned long long as_long_bits(double value) { return (union Double){.value = value}.bits; }
static float from_f16(unsigned short bits) { return (union Half){.bits = bits}.value; }
static unsigned short to_f16(float value) { return (union Half){.value = value}.bits; }
"#;

/// The harness, given in parts, includes a file of `kernels/` and supplies what CUDA would.
pub fn compile(harness: &[&str]) -> libloading::Library {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (
        folder.path().join("harness.c"),
        folder.path().join("harness.so"),
    );
    std::fs::write(&source, [CONVERSIONS, &harness.concat()].concat()).unwrap();
    // A GPU faults on a misaligned access, so this build traps on one too.
    let flags = [
        "-shared",
        "-fPIC",
        "-O1",
        "-fno-strict-aliasing",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
        "-I",
        concat!(env!("CARGO_MANIFEST_DIR"), "/kernels"),
        "-o",
    ];
    assert!(
        Command::new("cc")
            .args(flags)
            .arg(&library)
            .arg(&source)
            .status()
            .unwrap()
            .success()
    );
    // SAFETY: it has no initialisers.
    unsafe { libloading::Library::new(&library) }.unwrap()
}
