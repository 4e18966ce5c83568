//! Awaits copies in tokio. No worker thread blocks while the GPUs work.

mod common;

const LEN: u32 = 4 << 20;

#[tokio::main]
async fn main() -> common::Outcome {
    let (ferry, from, to) = common::open()?;
    // Setting up blocks, so it is done before the tasks start.
    ferry.prepare(from, to, LEN as usize * size_of::<u32>())?;

    let mut tasks = Vec::new();
    for task in 0..4 {
        let numbers: Vec<u32> = (task * LEN..(task + 1) * LEN).collect();
        let (mut src, dst) = (
            ferry.alloc(from, numbers.len())?,
            ferry.alloc(to, numbers.len())?,
        );
        ferry.upload(&numbers, &mut src)?;
        let ferry = ferry.clone();
        // The transfer owns both buffers, so cancelling the task could not free them too soon.
        tasks.push((
            numbers,
            tokio::spawn(async move { ferry.start(src, dst)?.await }),
        ));
    }
    for (index, (numbers, task)) in tasks.into_iter().enumerate() {
        let (_src, dst) = task.await??;
        assert!(ferry.to_vec(&dst)? == numbers);
        println!("Task {index}'s numbers are on GPU {}.", dst.gpu());
    }
    Ok(())
}
