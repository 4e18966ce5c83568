//! Gives the library NCCL's soname. Once it is loaded, the dynamic loader then takes it for NCCL.

fn main() {
    // Cargo would pass `rustc-link-arg-cdylib` on to the Python extension, which depends on this crate.
    println!("cargo::rustc-link-arg=-Wl,-soname,libnccl.so.2");
    println!("cargo::rerun-if-changed=build.rs");
}
