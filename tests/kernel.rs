//! Runs the copy kernel's own source on the CPU, compiled as C by the compiler that links Rust.

#[path = "../src/driver/kernel_arguments.rs"]
mod kernel_arguments;
mod support;

use std::process::Command;

use kernel_arguments::{KernelArguments, MOVES_A_LAUNCH};

const HARNESS: &str = r#"
#define __global__
static struct { unsigned x; } threadIdx, blockIdx, blockDim;
#include "copy_blocks.cu"

void launch(const struct Arguments *arguments, unsigned threads) {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < arguments->count; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            gpuferry_copy_blocks(*arguments);
}

unsigned long arguments_bytes(void) { return sizeof(struct Arguments); }
"#;

#[test]
fn the_kernel_copies_its_blocks_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (
        folder.path().join("harness.c"),
        folder.path().join("harness.so"),
    );
    std::fs::write(&source, HARNESS).unwrap();
    // A GPU faults on a misaligned access, so this build traps on one too.
    let flags = [
        "-shared",
        "-fPIC",
        "-O1",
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
    // SAFETY: it has no initialisers, and these are the signatures above.
    let (launch, size, _library) = unsafe {
        let library = libloading::Library::new(&library).unwrap();
        let launch = *library
            .get::<unsafe extern "C" fn(&KernelArguments, u32)>("launch")
            .unwrap();
        (
            launch,
            library
                .get::<extern "C" fn() -> usize>("arguments_bytes")
                .unwrap()(),
            library,
        )
    };
    assert_eq!(size, size_of::<KernelArguments>());

    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..150 {
        let unit = random.choice([1, 4, 16]).unwrap();
        let (block, count) = (
            unit * random.usize(1..600),
            random.choice([1, 7, MOVES_A_LAUNCH]).unwrap(),
        );
        let (read_at, write_at) = (unit * random.usize(..5), unit * random.usize(..5));
        let (src, mut dst) = (
            support::random(read_at + (count + 1) * block),
            support::random(write_at + (count + 1) * block),
        );
        let (mut expected, mut targets) = (dst.clone(), (0..=count).collect::<Vec<_>>());
        random.shuffle(&mut targets);
        let mut moves = [[0; 2]; MOVES_A_LAUNCH];
        for (slot, &to) in moves.iter_mut().zip(&targets[..count]) {
            let from = random.usize(..=count);
            *slot = [from as u32, to as u32];
            expected[write_at + to * block..][..block]
                .copy_from_slice(&src[read_at + from * block..][..block]);
        }
        let arguments = KernelArguments {
            dst: dst[write_at..].as_mut_ptr() as u64,
            src: src[read_at..].as_ptr() as u64,
            block_bytes: block as u64,
            count: count as u64,
            moves,
        };
        // SAFETY: every block lies within its vector.
        unsafe { launch(&arguments, 256) };
        assert!(dst == expected, "{count} blocks of {block} bytes");
    }
}
