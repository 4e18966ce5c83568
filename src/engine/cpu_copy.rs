//! Copies between ordinary and pinned memory on several cores.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use crate::sync::{Condvar, Mutex, Rank};

/// One core copies at a fraction of a PCIe link's rate, and about this many fill the fastest link.
const MOST_CORES: usize = 8;
/// With less than this each, waking another thread costs more than it saves.
const LEAST_A_CORE: usize = 256 << 10;
/// A helper looks for more work for this long before it sleeps, since a copy's next chunk comes
/// sooner than a thread can be woken.
const SPIN: Duration = Duration::from_micros(200);

/// Part of a copy, by its addresses. Its caller waits until `left` is zero.
struct Part {
    src: usize,
    dst: usize,
    bytes: usize,
    left: Arc<AtomicUsize>,
}

/// The helpers serve the whole process, and start with its first large copy.
static PARTS: Mutex<VecDeque<Part>> = Mutex::new(Rank::Leaf, VecDeque::new());
static ADDED: Condvar = Condvar::new();

/// How many cores are worth using for so many bytes.
pub(super) fn cores_for(bytes: usize, cpu_count: usize) -> usize {
    (bytes / LEAST_A_CORE).clamp(1, cpu_count.clamp(1, MOST_CORES))
}

pub(super) fn copy_on(cores: usize, src: &[u8], dst: &mut [u8]) {
    assert_eq!(src.len(), dst.len());
    if cores == 1 {
        return dst.copy_from_slice(src);
    }
    start_helpers();
    let share = src.len().div_ceil(cores);
    let left = Arc::new(AtomicUsize::new(src.len().div_ceil(share)));
    let parts = src
        .chunks(share)
        .zip(dst.chunks_mut(share))
        .map(|(src, dst)| Part {
            src: src.as_ptr().expose_provenance(),
            dst: dst.as_mut_ptr().expose_provenance(),
            bytes: src.len(),
            left: left.clone(),
        });
    PARTS.lock().extend(parts);
    ADDED.notify_all();
    // The caller works too, so the copy finishes even if there are no helpers.
    while left.load(Ordering::Acquire) > 0 {
        if !copy_a_part() {
            std::thread::yield_now();
        }
    }
}

/// Says whether there was one.
fn copy_a_part() -> bool {
    let Some(Part {
        src,
        dst,
        bytes,
        left,
    }) = PARTS.lock().pop_front()
    else {
        return false;
    };
    let src = std::ptr::with_exposed_provenance::<u8>(src);
    // SAFETY: `copy_on` holds its borrows of both slices until this part is counted, and cannot
    // unwind before then. No two parts write the same bytes.
    unsafe { src.copy_to_nonoverlapping(std::ptr::with_exposed_provenance_mut(dst), bytes) };
    left.fetch_sub(1, Ordering::Release);
    true
}

fn start_helpers() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 1..cores.min(MOST_CORES) {
            _ = std::thread::Builder::new()
                .name("gpuferry-copy".into())
                .spawn(help);
        }
    });
}

fn help() {
    let mut last_work = Instant::now();
    loop {
        if copy_a_part() {
            last_work = Instant::now();
        } else if last_work.elapsed() < SPIN {
            std::thread::yield_now();
        } else {
            let mut parts = PARTS.lock();
            while parts.is_empty() {
                ADDED.wait(&mut parts);
            }
        }
    }
}
