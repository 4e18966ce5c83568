//! Work on one GPU's stream feeds another's, and the host does not wait until the end.

mod common;

const LEN: usize = 1 << 20;
const BATCHES: usize = 8;

fn main() -> common::Outcome {
    let (ferry, from, to) = common::open()?;
    let (producer, consumer) = (ferry.stream(from)?, ferry.stream(to)?);
    let (producing, consuming) = (ferry.with_stream(&producer)?, ferry.with_stream(&consumer)?);
    let (mut batch, mut input) = (ferry.alloc::<f32>(from, LEN)?, ferry.alloc::<f32>(to, LEN)?);
    let mut results = ferry.alloc::<f32>(to, BATCHES * LEN)?;
    ferry.prepare(from, to, LEN * size_of::<f32>())?;

    for index in 0..BATCHES {
        // The fill and the last copy stand for kernels, which `DeviceBuffer::use_on` would queue.
        producing.fill(&mut batch, index as f32 + 0.5)?;
        ferry.copy(&batch, &mut input)?.order_before(&consumer)?;
        consuming.copy(
            &input,
            &mut results.view_mut(index * LEN..(index + 1) * LEN)?,
        )?;
    }
    let all_consumed = ferry.record(&consumer)?;
    println!(
        "All {BATCHES} batches are queued. Finished yet: {}.",
        all_consumed.is_done()?
    );

    all_consumed.wait()?;
    let results = ferry.to_vec(&results)?;
    assert!(
        results
            .iter()
            .enumerate()
            .all(|(index, &value)| value == (index / LEN) as f32 + 0.5)
    );
    println!("Every batch arrived, in order.");
    Ok(())
}
