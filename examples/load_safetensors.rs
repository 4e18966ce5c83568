//! Loads a safetensors file onto all the GPUs, an equal share on each, with a progress bar.
//!
//! `cargo run --release --example load_safetensors -- model.safetensors`. With no file, it makes up a
//! small one.

mod common;

use std::fs::File;
use std::io::Write;

use indicatif::{ProgressBar, ProgressStyle};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

fn made_up_model() -> common::Outcome<File> {
    let mut weights = vec![0; 48 << 20];
    fastrand::fill(&mut weights);
    let mut tensors = Vec::new();
    for (layer, bytes) in weights.chunks(512 << 10).enumerate() {
        tensors.push((
            format!("layers.{layer}.weight"),
            TensorView::new(Dtype::F16, vec![512, 512], bytes)?,
        ));
    }
    let mut file = tempfile::tempfile()?;
    file.write_all(&safetensors::serialize(tensors, None)?)?;
    Ok(file)
}

fn main() -> common::Outcome {
    let (ferry, ..) = common::open()?;
    let file = match std::env::args_os().nth(1) {
        Some(path) => {
            File::open(&path).map_err(|error| format!("cannot open {}: {error}", path.display()))?
        }
        None => made_up_model()?,
    };
    // SAFETY: nothing changes the file while it is loaded.
    let mapped = unsafe { memmap2::Mmap::map(&file) }?;
    let model = SafeTensors::deserialize(&mapped)
        .map_err(|error| format!("this is not a whole safetensors file: {error}"))?;
    let mut tensors = model.tensors();
    tensors.sort_by_key(|(_, tensor)| tensor.data().as_ptr());

    let gpus = ferry.topology().gpus().len();
    let total: usize = tensors.iter().map(|(_, tensor)| tensor.data().len()).sum();
    let mut placed = Vec::new();
    let mut before = 0;
    for (_, tensor) in &tensors {
        placed.push((before * gpus / (total + 1), tensor.data()));
        before += tensor.data().len();
    }

    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}")?;
    let bar = ProgressBar::new(total as u64).with_style(style);
    let shown = bar.clone();
    let watched = ferry.with_progress(move |done, _| shown.set_position(done));
    let buffers = watched.alloc_many_from(placed.iter().copied())?;
    bar.finish();
    println!(
        "{} tensors, {} bytes, are on {gpus} GPUs.",
        buffers.len(),
        bar.position()
    );

    for (buffer, (name, tensor)) in buffers.iter().zip(&tensors) {
        assert!(ferry.to_vec(buffer)? == tensor.data(), "{name} is wrong");
    }
    println!("Every tensor is right.");
    Ok(())
}
