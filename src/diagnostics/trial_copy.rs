//! One copy of a trial: its buffers, and the bytes that must arrive.

use std::io::{self, Read, Write};

use crate::api::{Ferry, Receipt};
use crate::error::{Error, Result};
use crate::layout::{BlockMap, Layout};
use crate::memory::{Destination, DeviceBuffer, PinnedBuffer, Region, Source};
use crate::pattern::Pattern;
use crate::plan::Plan;
use crate::route::Place;

pub(super) enum TrialBuffer {
    Device(DeviceBuffer<u8>),
    Pinned(PinnedBuffer<u8>),
    Pageable(Vec<u8>),
}

impl TrialBuffer {
    fn new(ferry: &Ferry, place: Place, near: usize, bytes: usize) -> Result<Self> {
        let no_room = |()| Error::Unavailable {
            reason: format!("the host has no room for {bytes} more bytes; ask for a smaller size"),
        };
        Ok(match place {
            Place::Gpu(gpu) => Self::Device(ferry.alloc(gpu, bytes)?),
            Place::Pinned => Self::Pinned(ferry.alloc_pinned(near, bytes)?),
            Place::Pageable => Self::Pageable(bytemuck::try_zeroed_vec(bytes).map_err(no_room)?),
        })
    }

    pub fn region(&self) -> Region<'_> {
        match self {
            Self::Device(buffer) => buffer.region(),
            Self::Pinned(buffer) => buffer.region(),
            Self::Pageable(bytes) => Region::pageable(bytes.len()),
        }
    }
}

/// Scattered blocks: the map, and for each block of the destination where its bytes come from.
struct Scattering {
    map: BlockMap,
    block_bytes: usize,
    sources: Vec<Option<usize>>,
}

impl Scattering {
    /// Takes `count` blocks at random out of twice as many, at both ends.
    fn new(count: usize, block_bytes: usize) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(count as u64);
        let mut shuffled = || {
            let mut blocks: Vec<usize> = (0..2 * count).collect();
            random.shuffle(&mut blocks);
            blocks
        };
        let moves: Vec<(usize, usize)> =
            shuffled().into_iter().zip(shuffled()).take(count).collect();
        let mut sources = vec![None; 2 * count];
        for &(from, to) in &moves {
            sources[to] = Some(from);
        }
        Ok(Self {
            map: BlockMap::new(block_bytes, moves)?,
            block_bytes,
            sources,
        })
    }
}

/// A buffer's right contents, to read from or to compare with what is written.
struct Contents<'a> {
    pattern: Pattern,
    scattering: Option<&'a Scattering>,
    offset: usize,
    scratch: Vec<u8>,
    matches: bool,
}

impl<'a> Contents<'a> {
    fn new(pattern: Pattern, scattering: Option<&'a Scattering>) -> Self {
        Self {
            pattern,
            scattering,
            offset: 0,
            scratch: Vec::new(),
            matches: true,
        }
    }
}

impl Read for Contents<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (from, len) = match self.scattering {
            None => (Some(self.offset), out.len()),
            Some(Scattering {
                block_bytes,
                sources,
                ..
            }) => {
                let within = self.offset % block_bytes;
                (
                    sources[self.offset / block_bytes].map(|block| block * block_bytes + within),
                    out.len().min(block_bytes - within),
                )
            }
        };
        match from {
            Some(from) => self.pattern.write(from, &mut out[..len]),
            None => out[..len].fill(0),
        }
        self.offset += len;
        Ok(len)
    }
}

impl Write for Contents<'_> {
    fn write(&mut self, found: &[u8]) -> io::Result<usize> {
        let found = &found[..found.len().min(64 << 10)];
        let mut expected = std::mem::take(&mut self.scratch);
        expected.resize(found.len(), 0);
        self.read_exact(&mut expected)?;
        self.matches &= expected == found;
        self.scratch = expected;
        Ok(found.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct TrialCopy {
    pub src: TrialBuffer,
    pub dsts: Vec<TrialBuffer>,
    bytes: usize,
    pattern: Pattern,
    scattering: Option<Scattering>,
}

impl TrialCopy {
    /// `near` is the GPU whose NUMA node pinned memory goes on. The source is still to be filled.
    pub fn new(
        ferry: &Ferry,
        src: Place,
        dsts: &[Place],
        near: usize,
        bytes: usize,
        blocks: Option<usize>,
    ) -> Result<Self> {
        let room = bytes.saturating_mul(if blocks.is_some() { 2 } else { 1 });
        // As a broadcast sorts them, so that its plan is the one that is reported.
        let mut sorted = dsts.to_vec();
        sorted.sort_by_key(|dst| dst.gpu());
        Ok(Self {
            src: TrialBuffer::new(ferry, src, near, room)?,
            dsts: sorted
                .iter()
                .map(|&dst| TrialBuffer::new(ferry, dst, near, room))
                .collect::<Result<_>>()?,
            bytes,
            pattern: Pattern::fresh(),
            scattering: blocks
                .map(|count| Scattering::new(count, bytes / count))
                .transpose()?,
        })
    }

    pub fn layout(&self) -> Layout<'_> {
        layout(self.scattering.as_ref(), self.bytes)
    }

    /// The source, the destinations and the layout, for a baseline to copy.
    pub fn parts(&mut self) -> (&mut TrialBuffer, &mut [TrialBuffer], Layout<'_>) {
        (
            &mut self.src,
            &mut self.dsts,
            layout(self.scattering.as_ref(), self.bytes),
        )
    }

    pub fn fill_source(&mut self, ferry: &Ferry) -> Result<()> {
        let contents = Contents::new(self.pattern, None);
        match &mut self.src {
            TrialBuffer::Device(buffer) => return ferry.upload_from(contents, buffer),
            TrialBuffer::Pinned(buffer) => self.pattern.write(0, buffer.as_mut_slice()?),
            TrialBuffer::Pageable(bytes) => self.pattern.write(0, bytes),
        }
        Ok(())
    }

    /// Zeroes the destinations, and waits for that.
    pub fn clear_destinations(&mut self, ferry: &Ferry) -> Result<()> {
        for dst in &mut self.dsts {
            match dst {
                TrialBuffer::Device(buffer) => ferry.fill(buffer, 0)?.wait()?,
                TrialBuffer::Pinned(buffer) => buffer.as_mut_slice()?.fill(0),
                TrialBuffer::Pageable(bytes) => bytes.fill(0),
            }
        }
        Ok(())
    }

    /// Compares every byte of every destination, those between the blocks included.
    pub fn has_arrived(&self, ferry: &Ferry) -> Result<bool> {
        for dst in &self.dsts {
            let mut contents = Contents::new(self.pattern, self.scattering.as_ref());
            let compared = match dst {
                TrialBuffer::Device(buffer) => ferry.download_to(buffer, &mut contents).map(Ok)?,
                TrialBuffer::Pinned(buffer) => contents.write_all(buffer.as_slice()?),
                TrialBuffer::Pageable(bytes) => contents.write_all(bytes),
            };
            if compared.is_err() || !contents.matches {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The plan that it takes, as far as is known now.
    pub fn plan(&self, ferry: &Ferry) -> Result<Plan> {
        let dsts = self.dsts.iter().map(|dst| dst.region().end);
        let mut request = ferry
            .options
            .request(self.src.region().end, dsts, self.bytes);
        request.scatter = self.layout().scatter();
        ferry.explain(&request, self.bytes)
    }

    /// Makes the call that a user would. A copy with a pageable end is over when that returns.
    pub fn queue(&mut self, ferry: &Ferry) -> Result<Option<Receipt>> {
        let map = self.scattering.as_ref().map(|scattering| &scattering.map);
        match (&self.src, &mut self.dsts[..]) {
            (TrialBuffer::Device(src), [TrialBuffer::Pageable(dst)]) => {
                ferry.download(src, dst).map(|()| None)
            }
            (TrialBuffer::Pageable(src), dsts) => ferry
                .broadcast_from_host(src, &mut on_gpus(dsts))
                .map(|()| None),
            (TrialBuffer::Device(src), [TrialBuffer::Pinned(dst)]) => {
                copy(ferry, src, dst, map).map(Some)
            }
            (TrialBuffer::Device(src), dsts) => copy_to_gpus(ferry, src, dsts, map).map(Some),
            (TrialBuffer::Pinned(src), dsts) => copy_to_gpus(ferry, src, dsts, map).map(Some),
        }
    }
}

fn layout(scattering: Option<&Scattering>, bytes: usize) -> Layout<'_> {
    match scattering {
        Some(Scattering {
            map, block_bytes, ..
        }) => Layout::Blocks {
            map,
            block_bytes: *block_bytes,
        },
        None => Layout::Contiguous(bytes),
    }
}

fn on_gpus(buffers: &mut [TrialBuffer]) -> Vec<&mut DeviceBuffer<u8>> {
    let mut on_gpus = Vec::new();
    for buffer in buffers {
        if let TrialBuffer::Device(buffer) = buffer {
            on_gpus.push(buffer);
        }
    }
    on_gpus
}

fn copy(
    ferry: &Ferry,
    src: &impl Source<u8>,
    dst: &mut impl Destination<u8>,
    map: Option<&BlockMap>,
) -> Result<Receipt> {
    match map {
        Some(map) => ferry.copy_blocks(src, dst, map),
        None => ferry.copy(src, dst),
    }
}

fn copy_to_gpus(
    ferry: &Ferry,
    src: &impl Source<u8>,
    dsts: &mut [TrialBuffer],
    map: Option<&BlockMap>,
) -> Result<Receipt> {
    match dsts {
        [TrialBuffer::Device(dst)] => copy(ferry, src, dst, map),
        _ => ferry.broadcast(src, &mut on_gpus(dsts)),
    }
}
