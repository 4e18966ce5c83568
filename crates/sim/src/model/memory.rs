//! One address space for every GPU and the pinned host memory.

use std::collections::BTreeMap;

use super::exported::ExportedBytes;
use super::hazard::Shadow;
use super::pages::{PAGE, Page, Pages};

/// Far from where Linux puts a process's heap and mappings. Addresses are never reused.
const DEVICE_ADDRESSES: std::ops::Range<u64> = 0x0400_0000_0000_0000..0x0500_0000_0000_0000;

/// How device memory was allocated, which decides how other GPUs come to reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allocator {
    Plain,
    Pool,
    /// `cuMemCreate`. `granted` has a bit for each ordinal that may use the range in question.
    Virtual {
        granted: u128,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    Device {
        gpu: usize,
        allocator: Allocator,
    },
    /// `only_for` is the one GPU that may use memory which is not portable.
    Pinned {
        node: u32,
        only_for: Option<usize>,
    },
}

pub(crate) struct Allocation {
    pub len: u64,
    pub home: Home,
    /// The GPU that holds it, or whose context pinned it.
    pub gpu: usize,
    pub shadow: Shadow,
    /// Its free has been queued, and has yet to run.
    pub free_is_queued: bool,
    /// Pinned memory has none, since its bytes are at its address. Nor has memory that is `exported`.
    pages: Option<Pages>,
    pub exported: Option<ExportedBytes>,
}

impl Allocation {
    /// For memory that nothing has been written to yet.
    pub fn keep_bytes_in(&mut self, exported: ExportedBytes) {
        self.pages = None;
        self.exported = Some(exported);
    }
}

/// A range of addresses that stands for the start of another allocation.
#[derive(Clone, Copy)]
pub(crate) struct Mapping {
    pub len: u64,
    /// That allocation's own address, which the program is never told.
    pub physical: u64,
    /// A bit for each ordinal that may use it.
    pub granted: u128,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub dst: u64,
    pub src: u64,
    pub len: u64,
}

#[derive(Default)]
pub(crate) struct Memory {
    allocations: BTreeMap<u64, Allocation>,
    pub mappings: BTreeMap<u64, Mapping>,
    used_addresses: u64,
}

pub(crate) fn is_device_address(address: u64) -> bool {
    DEVICE_ADDRESSES.contains(&address)
}

impl Memory {
    /// Sets addresses aside. `alignment` is a power of two. `None` if there are too few left.
    pub fn reserve(&mut self, len: u64, alignment: u64) -> Option<u64> {
        let address = (DEVICE_ADDRESSES.start + self.used_addresses)
            .checked_next_multiple_of(alignment.max(PAGE as u64))?;
        // The gap makes an overrun miss the next allocation.
        let end = address.checked_add(len)?.checked_add(PAGE as u64)?;
        if end > DEVICE_ADDRESSES.end {
            return None;
        }
        self.used_addresses = end - DEVICE_ADDRESSES.start;
        Some(address)
    }

    pub fn allocate(&mut self, gpu: usize, allocator: Allocator, len: u64) -> Option<u64> {
        let address = self.reserve(len, 1)?;
        self.insert(address, len, Home::Device { gpu, allocator }, gpu);
        Some(address)
    }

    pub fn insert(&mut self, address: u64, len: u64, home: Home, gpu: usize) {
        let pages = matches!(home, Home::Device { .. }).then(|| Pages::new(len as usize));
        self.allocations.insert(
            address,
            Allocation {
                len,
                home,
                gpu,
                shadow: Shadow::new(len),
                free_is_queued: false,
                pages,
                exported: None,
            },
        );
    }

    pub fn remove(&mut self, address: u64) {
        self.allocations.remove(&address);
    }

    /// The mapping that holds `address`, and the offset within it.
    pub fn mapping(&self, address: u64) -> Option<(Mapping, u64)> {
        let (base, mapping) = self.mappings.range(..=address).next_back()?;
        (address - base < mapping.len).then(|| (*mapping, address - base))
    }

    /// The allocation that holds `address`, through any mapping, and the offset within it.
    pub fn find(&mut self, mut address: u64) -> Option<(&mut Allocation, u64)> {
        if let Some((mapping, offset)) = self.mapping(address) {
            address = mapping.physical + offset;
        }
        let (base, allocation) = self.allocations.range_mut(..=address).next_back()?;
        (address - base < allocation.len).then(|| (allocation, address - base))
    }

    /// Whether any of these bytes lies in an allocation.
    pub fn has_any_of(&self, address: u64, len: u64) -> bool {
        let last = self
            .allocations
            .range(..address.saturating_add(len))
            .next_back();
        last.is_some_and(|(base, allocation)| base + allocation.len > address)
    }

    pub fn bytes_where(&self, counts: impl Fn(Home) -> bool) -> u64 {
        self.allocations
            .values()
            .filter(|allocation| counts(allocation.home))
            .map(|allocation| allocation.len)
            .sum()
    }

    pub fn pinned_bytes_by_node(&self) -> BTreeMap<u32, u64> {
        let mut totals = BTreeMap::new();
        for allocation in self.allocations.values() {
            if let Home::Pinned { node, .. } = allocation.home {
                *totals.entry(node).or_default() += allocation.len;
            }
        }
        totals
    }

    /// The pages at a device address, and how much of `len` lies in the first of them.
    fn pages(&mut self, address: u64, len: u64) -> Option<(&mut Pages, usize, usize)> {
        let (allocation, offset) = self.find(address)?;
        let offset = offset as usize;
        Some((
            allocation.pages.as_mut()?,
            offset,
            (len as usize).min(PAGE - offset % PAGE),
        ))
    }

    /// Where bytes that are not in pages lie. Host memory counts only while it is pinned, so nothing is
    /// written after a free.
    pub fn flat_address(&mut self, address: u64, len: u64) -> Option<*mut u8> {
        let (allocation, offset) = self.find(address)?;
        let address = match &allocation.exported {
            Some(exported) => exported.host_address() + offset,
            None => address,
        };
        (allocation.pages.is_none() && len <= allocation.len - offset).then_some(address as *mut u8)
    }

    fn flat_bytes(&mut self, address: u64, len: u64) -> Option<&mut [u8]> {
        let start = self.flat_address(address, len)?;
        // SAFETY: whoever pinned this range promised that it stays valid, and that the
        // simulator may access it as a GPU would, until it is unpinned. Exported bytes are its own.
        Some(unsafe { std::slice::from_raw_parts_mut(start, len as usize) })
    }

    /// Reads device or pinned memory. What has been freed reads as it was in `out`.
    pub fn read(&mut self, mut address: u64, mut out: &mut [u8]) {
        if let Some(bytes) = self.flat_bytes(address, out.len() as u64) {
            return out.copy_from_slice(bytes);
        }
        while let Some((pages, offset, len @ 1..)) = self.pages(address, out.len() as u64) {
            let (now, rest) = out.split_at_mut(len);
            match pages.page(offset) {
                Page::Uniform(byte) => now.fill(*byte),
                Page::Bytes(bytes) => now.copy_from_slice(&bytes[offset % PAGE..][..len]),
            }
            (address, out) = (address + len as u64, rest);
        }
    }

    pub fn write(&mut self, mut address: u64, mut bytes: &[u8]) {
        if let Some(out) = self.flat_bytes(address, bytes.len() as u64) {
            return out.copy_from_slice(bytes);
        }
        while let Some((pages, offset, len @ 1..)) = self.pages(address, bytes.len() as u64) {
            pages.write(offset, &bytes[..len]);
            (address, bytes) = (address + len as u64, &bytes[len..]);
        }
    }

    pub fn fill(&mut self, mut address: u64, mut left: u64, byte: u8) {
        if let Some(out) = self.flat_bytes(address, left) {
            return out.fill(byte);
        }
        while let Some((pages, offset, mut len @ 1..)) = self.pages(address, left) {
            if len == PAGE {
                len = pages.fill_whole_pages(offset, left as usize, byte);
            } else {
                pages.fill(offset, len, byte);
            }
            (address, left) = (address + len as u64, left - len as u64);
        }
    }

    pub fn copy(
        &mut self,
        Segment {
            mut dst,
            mut src,
            len: mut left,
        }: Segment,
    ) {
        if let Some(source) = self.flat_bytes(src, left) {
            let source: *const [u8] = source;
            // SAFETY: it stays pinned during this call, and overlapping copies are refused.
            return self.write(dst, unsafe { &*source });
        }
        while let Some((pages, offset, len @ 1..)) = self.pages(src, left) {
            let page = pages.page(offset).clone();
            match (self.pages(dst, len as u64), page) {
                (Some((pages, at, PAGE)), page) => pages.set_page(at, page),
                (_, Page::Uniform(byte)) => self.fill(dst, len as u64, byte),
                (_, Page::Bytes(bytes)) => self.write(dst, &bytes[offset % PAGE..][..len]),
            }
            let len = len as u64;
            (dst, src, left) = (dst + len, src + len, left - len);
        }
    }
}
