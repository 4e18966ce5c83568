//! Memory that other allocators make, on the stand-in: virtual memory, and pinned memory.

mod support;

use std::sync::Arc;

use gpuferry::cudarc::driver::{CudaContext, sys};
use gpuferry::{BlockMap, DeviceBuffer, Error, Ferry, Route};
use gpuferry_standin::{StandIn, inside};
use support::*;

const GRANULE: usize = 2 * MIB;

/// One range of addresses over several physical allocations, like one of PyTorch's expandable
/// segments.
struct Segment {
    context: Arc<CudaContext>,
    address: u64,
    bytes: usize,
}

fn location(gpu: usize) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: gpu as i32,
    }
}

impl Segment {
    /// No GPU can use it yet.
    fn mapped(gpu: usize, granules: usize) -> Self {
        let context = CudaContext::new(gpu).unwrap();
        let bytes = granules * GRANULE;
        let mut address = 0;
        // SAFETY: all zeros is a valid property struct, and every pointer is to a local.
        unsafe {
            let properties = sys::CUmemAllocationProp {
                type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                location: location(gpu),
                ..std::mem::zeroed()
            };
            sys::cuMemAddressReserve(&mut address, bytes, 0, 0, 0)
                .result()
                .unwrap();
            // Backwards, so that neighbours in the range are not neighbours in physical memory.
            for index in (0..granules).rev() {
                let (mut handle, at) = (0, address + (index * GRANULE) as u64);
                sys::cuMemCreate(&mut handle, GRANULE, &properties, 0)
                    .result()
                    .unwrap();
                sys::cuMemMap(at, GRANULE, 0, handle, 0).result().unwrap();
                sys::cuMemRelease(handle).result().unwrap();
            }
        }
        Self {
            context,
            address,
            bytes,
        }
    }

    /// Only its own GPU can use it.
    fn new(gpu: usize, granules: usize) -> Self {
        let segment = Self::mapped(gpu, granules);
        segment.grant(gpu);
        segment
    }

    fn grant(&self, gpu: usize) {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc {
            location: location(gpu),
            flags,
        };
        // SAFETY: the list has one entry.
        unsafe { sys::cuMemSetAccess(self.address, self.bytes, &access, 1) }
            .result()
            .unwrap();
    }

    /// A buffer that starts inside the first mapping, and unmaps the segment when it is done with.
    fn adopt(self, ferry: &Ferry, len: usize) -> DeviceBuffer<u8> {
        // SAFETY: the range lies in the segment, which lives as long as the buffer needs it.
        unsafe { ferry.adopt(self.context.ordinal(), self.address + 1000, len, None, self) }
            .unwrap()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: the range is this segment's own.
        unsafe {
            sys::cuMemUnmap(self.address, self.bytes).result().unwrap();
            sys::cuMemAddressFree(self.address, self.bytes)
                .result()
                .unwrap();
        }
    }
}

const LEN: usize = 2 * GRANULE + 12_345;

/// Copies into, between and out of virtual memory, from one GPU to the other each time.
fn copy_through_virtual_memory(ferry: &Ferry, route: Option<Route>, from: usize, to: usize) {
    let (input, sent) = filled(ferry, to, LEN);
    let mut src = Segment::new(from, 3).adopt(ferry, LEN);
    let mut dst = Segment::new(to, 3).adopt(ferry, LEN);
    let mut output = ferry.alloc::<u8>(from, LEN).unwrap();
    let link = route.map_or(ferry.clone(), |route| ferry.with_route(route));
    link.copy(&input, &mut src).unwrap();
    link.copy(&src, &mut dst).unwrap();
    link.copy(&dst, &mut output).unwrap();
    // Each is unmapped when its last copy is over. Any earlier would be a hazard.
    drop((src, dst));
    assert!(ferry.to_vec(&output).unwrap() == sent, "{route:?}");
    assert_eq!(inside::hazards(), "", "{route:?}");
}

#[test]
fn virtual_memory_is_copied_without_peer_access() {
    StandIn::new(GEFORCE).run_test(|| {
        let ferry = small().build().unwrap();
        for route in [
            None,
            Some(Route::Driver),
            Some(Route::Staged),
            Some(Route::Nccl),
        ] {
            copy_through_virtual_memory(&ferry, route, 7, 0);
        }
    });
}

/// Enabling peer access does not cover virtual memory, and the driver then quietly uses the host.
#[test]
fn virtual_memory_crosses_an_nvlink_that_it_was_not_granted_to() {
    StandIn::new(NVLINK).run_test(|| {
        let ferry = small().build().unwrap();
        copy_through_virtual_memory(&ferry, None, 0, 1);
        for route in [Route::Direct, Route::Nccl] {
            // The first round includes the probes' bytes.
            copy_through_virtual_memory(&ferry, Some(route), 0, 1);
            let before = inside::counts().nvlink_bytes;
            copy_through_virtual_memory(&ferry, Some(route), 0, 1);
            assert_eq!(
                inside::counts().nvlink_bytes - before,
                3 * LEN as u64,
                "{route}"
            );
        }
    });
}

#[test]
fn scattered_blocks_cross_the_edges_of_mappings() {
    StandIn::new(NVLINK).run_test(|| {
        const BLOCK: usize = 3000;
        const COUNT: usize = 1000;
        let ferry = small().build().unwrap();
        let sent = random(BLOCK * COUNT);
        let mut src = Segment::new(0, 2).adopt(&ferry, sent.len());
        ferry.upload(&sent, &mut src).unwrap();
        let reversed =
            BlockMap::new(BLOCK, (0..COUNT).map(|from| (from, COUNT - 1 - from))).unwrap();
        for gpu in [0, 1] {
            let mut dst = Segment::new(gpu, 2).adopt(&ferry, sent.len());
            ferry.copy_blocks(&src, &mut dst, &reversed).unwrap();
            assert!(
                ferry
                    .to_vec(&dst)
                    .unwrap()
                    .chunks(BLOCK)
                    .eq(sent.chunks(BLOCK).rev())
            );
        }
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn pinned_memory_is_not_mistaken_for_its_gpus() {
    StandIn::new(NVLINK).run_test(|| {
        let ferry = small().build().unwrap();
        let context = CudaContext::new(0).unwrap();
        // SAFETY: the memory is never read.
        let pinned = unsafe { context.alloc_pinned::<u8>(KIB) }.unwrap();
        let address = pinned.as_ptr().unwrap() as u64;
        let mut ordinal = -1;
        let which = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        // SAFETY: the attribute is an int.
        unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), which, address) }
            .result()
            .unwrap();
        assert_eq!(ordinal, 0);

        // SAFETY: the memory outlives the call, which must refuse it.
        let outcome = unsafe { ferry.adopt::<u8>(0, address, KIB, None, ()) };
        assert!(matches!(outcome, Err(Error::Invalid { .. })), "{outcome:?}");
    });
}

#[test]
fn the_standin_holds_a_program_to_the_rules_of_virtual_memory() {
    StandIn::new(NVLINK).lenient().run_test(|| {
        let segment = Segment::mapped(0, 2);
        let stream = segment.context.new_stream().unwrap();
        // SAFETY: the stand-in checks the range.
        let fill =
            |len| unsafe { sys::cuMemsetD8Async(segment.address, 1, len, stream.cu_stream()) };
        assert!(fill(KIB).result().is_err());
        assert!(
            inside::hazards().contains("no mapping"),
            "{}",
            inside::hazards()
        );

        segment.grant(0);
        assert!(fill(2 * GRANULE + 1).result().is_err());
        assert!(
            inside::hazards().contains("overrun what is mapped"),
            "{}",
            inside::hazards()
        );
        // SAFETY: the stand-in checks the range.
        let unmapped = unsafe { sys::cuMemUnmap(segment.address, KIB) };
        assert!(unmapped.result().is_err());
        assert!(
            inside::hazards().contains("not whole mappings"),
            "{}",
            inside::hazards()
        );

        fill(2 * GRANULE).result().unwrap();
        assert_eq!(inside::counts().device_bytes, 2 * GRANULE as u64);
        drop(segment);
        assert!(
            inside::hazards().contains("freed while a fill"),
            "{}",
            inside::hazards()
        );
        assert_eq!(inside::counts().device_bytes, 0);
    });
}
