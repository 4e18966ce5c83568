//! One copy of a trial: its buffers, and the bytes that must arrive.

use std::io::{self, Read, Write};

use crate::api::Ferry;
use crate::error::{Error, Result};
use crate::exec::host::Host;
use crate::exec::{Job, Observer};
use crate::memory::pattern::Pattern;
use crate::memory::{BlockMap, DeviceBuffer, Layout, PinnedBuffer, Region};
use crate::plan::Place;
use crate::runtime::Fence;

pub(super) enum Held {
    Device(DeviceBuffer<u8>),
    Pinned(PinnedBuffer<u8>),
    Pageable(Vec<u8>),
}

impl Held {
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
        moves.iter().for_each(|&(from, to)| sources[to] = Some(from));
        Ok(Self { map: BlockMap::new(block_bytes, moves)?, block_bytes, sources })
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

impl Read for Contents<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (from, len) = match self.scattering {
            None => (Some(self.offset), out.len()),
            Some(Scattering { block_bytes, sources, .. }) => {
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

pub(super) struct Flow {
    pub src: Held,
    pub dsts: Vec<Held>,
    bytes: usize,
    pattern: Pattern,
    scattering: Option<Scattering>,
}

impl Flow {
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
        Ok(Self {
            src: Held::new(ferry, src, near, room)?,
            dsts: dsts
                .iter()
                .map(|&dst| Held::new(ferry, dst, near, room))
                .collect::<Result<_>>()?,
            bytes,
            pattern: Pattern::fresh(),
            scattering: blocks.map(|count| Scattering::new(count, bytes / count)).transpose()?,
        })
    }

    pub fn layout(&self) -> Layout<'_> {
        match &self.scattering {
            Some(Scattering { map, block_bytes, .. }) => {
                Layout::Blocks { map, block_bytes: *block_bytes }
            }
            None => Layout::Contiguous(self.bytes),
        }
    }

    pub fn fill_source(&mut self, ferry: &Ferry) -> Result<()> {
        let contents = Contents {
            pattern: self.pattern,
            scattering: None,
            offset: 0,
            scratch: Vec::new(),
            matches: true,
        };
        match &mut self.src {
            Held::Device(buffer) => return ferry.upload_from(contents, buffer),
            Held::Pinned(buffer) => self.pattern.write(0, buffer.as_mut_slice()?),
            Held::Pageable(bytes) => self.pattern.write(0, bytes),
        }
        Ok(())
    }

    pub fn clear_destinations(&mut self, ferry: &Ferry) -> Result<()> {
        self.dsts.iter_mut().try_for_each(|dst| match dst {
            Held::Device(buffer) => ferry.fill(buffer, 0).map(drop),
            Held::Pinned(buffer) => buffer.as_mut_slice().map(|bytes| bytes.fill(0)),
            Held::Pageable(bytes) => {
                bytes.fill(0);
                Ok(())
            }
        })
    }

    /// Compares every byte of every destination, those between the blocks included.
    pub fn has_arrived(&self, ferry: &Ferry) -> Result<bool> {
        self.dsts.iter().try_fold(true, |all, dst| {
            let mut contents = Contents {
                pattern: self.pattern,
                scattering: self.scattering.as_ref(),
                offset: 0,
                scratch: Vec::new(),
                matches: all,
            };
            let compared = match dst {
                Held::Device(buffer) => ferry.download_to(buffer, &mut contents).map(Ok)?,
                Held::Pinned(buffer) => contents.write_all(buffer.as_slice()?),
                Held::Pageable(bytes) => contents.write_all(bytes),
            };
            Ok(compared.is_ok() && contents.matches)
        })
    }

    /// Queues it as the library's own calls do.
    pub fn queue(&mut self, ferry: &Ferry, observer: Option<&Observer>) -> Result<Option<Fence>> {
        let mut landing = if let [Held::Pageable(bytes)] = &mut self.dsts[..] {
            Some(std::mem::take(bytes))
        } else {
            None
        };
        let outcome = (|| {
            let (binding, src) = (ferry.engine.runtime.binding(), self.src.region());
            let dsts: Vec<Region> =
                self.dsts
                    .iter()
                    .map(|dst| {
                        if landing.is_some() { Region::pageable(self.bytes) } else { dst.region() }
                    })
                    .collect();
            let job = Job { observer, ..ferry.job(&src, &dsts, self.layout()) };
            let host = match (&self.src, &mut landing) {
                _ if self.bytes == 0 => return Ok(None),
                (Held::Pageable(bytes), _) => Host::From(bytes),
                (_, Some(bytes)) => Host::To(bytes),
                _ => return Ok(ferry.engine.submit(&binding, &ferry.choices, job)?.1),
            };
            ferry.engine.submit_with_host(&binding, &ferry.choices, job, host).map(|_| None)
        })();
        landing.into_iter().for_each(|bytes| self.dsts[0] = Held::Pageable(bytes));
        outcome
    }
}
