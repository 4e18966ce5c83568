//! A long transfer for a trial to run behind.

use std::time::Duration;

use crate::api::{Ferry, Transfer};
use crate::error::{Error, Result};
use crate::memory::{Destination, DeviceBuffer, PinnedBuffer, Source};
use crate::route::Place;

/// How long the transfer runs alone first, so that its pipeline is full.
const HEAD_START: Duration = Duration::from_millis(2);

enum Buffers {
    BetweenGpus(DeviceBuffer<u8>, DeviceBuffer<u8>),
    Upload(PinnedBuffer<u8>, DeviceBuffer<u8>),
    Download(DeviceBuffer<u8>, PinnedBuffer<u8>),
}

/// It has its buffers unless a run has failed.
pub(super) struct Load(Option<Buffers>);

impl Load {
    /// A transfer owns its buffers, so pinned memory stands in for a pageable end.
    pub fn new(ferry: &Ferry, src: Place, dsts: &[Place], bytes: usize) -> Result<Self> {
        let buffers = match (
            src.gpu(),
            dsts.iter()
                .map(|dst| dst.gpu())
                .collect::<Vec<_>>()
                .as_slice(),
        ) {
            (Some(from), &[Some(to)]) => {
                Buffers::BetweenGpus(ferry.alloc(from, bytes)?, ferry.alloc(to, bytes)?)
            }
            (None, &[Some(to)]) => {
                Buffers::Upload(ferry.alloc_pinned(to, bytes)?, ferry.alloc(to, bytes)?)
            }
            (Some(from), &[None]) => {
                Buffers::Download(ferry.alloc(from, bytes)?, ferry.alloc_pinned(from, bytes)?)
            }
            _ => {
                return Err(Error::invalid(
                    "only a copy to one destination can run behind a transfer",
                ));
            }
        };
        let pinned = |place: Place| {
            if place == Place::Pageable {
                Place::Pinned
            } else {
                place
            }
        };
        ferry.prepare(pinned(src), pinned(dsts[0]), bytes)?;
        let mut load = Self(Some(buffers));
        load.run_with(ferry, || Ok(()))?;
        Ok(load)
    }

    /// Calls `meanwhile` while the transfer is in flight, and returns how long the transfer took.
    pub fn run_with(
        &mut self,
        ferry: &Ferry,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<Duration> {
        let driver = &ferry.engine.runtime().driver;
        let started = driver.now();
        self.0 = Some(
            match self.0.take().expect("a trial stops at its first failure") {
                Buffers::BetweenGpus(src, dst) => {
                    let (src, dst) = run(ferry, src, dst, meanwhile)?;
                    Buffers::BetweenGpus(src, dst)
                }
                Buffers::Upload(src, dst) => {
                    let (src, dst) = run(ferry, src, dst, meanwhile)?;
                    Buffers::Upload(src, dst)
                }
                Buffers::Download(src, dst) => {
                    let (src, dst) = run(ferry, src, dst, meanwhile)?;
                    Buffers::Download(src, dst)
                }
            },
        );
        Ok(driver.now() - started)
    }
}

fn run<S, D>(
    ferry: &Ferry,
    src: S,
    dst: D,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<(S, D)>
where
    S: Source<u8> + Send + 'static,
    D: Destination<u8> + Send + 'static,
{
    let bytes = src.element_count(crate::memory::Within);
    let mut transfer: Transfer<(S, D)> = ferry.start(src, dst)?;
    // A short transfer gets a shorter start, so that it is still in flight afterwards.
    let head_start = HEAD_START.min(Duration::from_nanos(bytes as u64 / 4000));
    _ = transfer.receipt()?.wait_timeout(head_start);
    meanwhile()?;
    transfer.wait()
}
