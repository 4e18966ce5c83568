//! What a `Ferry`, its handles, its buffers and its receipts share.

use std::sync::Arc;

use gpuferry::Stream;

use crate::failure::Outcome;
use crate::process::must_leak;
use crate::streams::LEGACY;

/// Whatever else holds part of the library holds this too, and drops it last. So the library shuts
/// down only here.
pub struct Instance {
    /// Taken only when it is dropped.
    ferry: Option<gpuferry::Ferry>,
    pub simulator: Option<gpuferry::sim::Simulator>,
}

impl Instance {
    pub fn new(ferry: gpuferry::Ferry, simulator: Option<gpuferry::sim::Simulator>) -> Arc<Self> {
        Arc::new(Self {
            ferry: Some(ferry),
            simulator,
        })
    }

    pub fn ferry(&self) -> &gpuferry::Ferry {
        self.ferry.as_ref().expect("it is there until the drop")
    }

    pub fn default_stream(&self, gpu: usize) -> Outcome<Stream> {
        // SAFETY: the default stream is always valid.
        Ok(unsafe { self.ferry().adopt_stream(gpu, LEGACY as _, ()) }?)
    }
}

/// Shutting down waits for work in flight. A destructor can answer no signal, and may hold the GIL,
/// so it leaves that to a thread.
impl Drop for Instance {
    fn drop(&mut self) {
        let ferry = self.ferry.take();
        if must_leak() {
            return std::mem::forget(ferry);
        }
        _ = std::thread::Builder::new()
            .name("gpuferry".into())
            .spawn(move || drop(ferry));
    }
}

/// A handle of the library's, and the streams that Python has named on it.
#[derive(Clone)]
pub struct Handle {
    pub ferry: gpuferry::Ferry,
    pub streams: Vec<Stream>,
    /// A call returns while it still uses pinned memory, as PyTorch's `non_blocking` allows.
    pub is_non_blocking: bool,
    pub instance: Arc<Instance>,
}

impl Handle {
    pub fn names_a_stream_on(&self, gpu: usize) -> bool {
        self.streams.iter().any(|stream| stream.gpu() == gpu)
    }

    /// The stream through which to order an array that names none of its own.
    pub fn stream_on(&self, gpu: usize) -> u64 {
        let named = self.streams.iter().rfind(|stream| stream.gpu() == gpu);
        named.map_or(LEGACY, |stream| stream.as_raw() as u64)
    }
}
