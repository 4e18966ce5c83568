//! Host memory that the caller allocated.

use std::sync::Arc;

use gpuferry::sim::Fault;
use gpuferry::{Error, StridedMap};

use crate::support::*;

#[test]
fn a_pinned_vector_comes_back_where_it_was_once_its_copies_are_over() {
    let rig = Rig::new(GEFORCE);
    let (src, sent) = filled(&rig, 7, 300 * KIB);
    let before = rig.sim.usage().pinned_bytes;
    let mut elements = random(sent.len());
    let address = elements.as_ptr();
    let mut pinned = rig.pin(0, &mut elements).unwrap();
    assert!(elements.is_empty() && rig.sim.usage().pinned_bytes == before + sent.len() as u64);
    rig.copy(&src, &mut pinned).unwrap();
    let elements = pinned.into_vec().unwrap();
    assert!(elements == sent && elements.as_ptr() == address);
    assert_eq!(rig.sim.usage().pinned_bytes, before);
}

#[test]
fn a_vector_that_cannot_be_pinned_is_left_as_it_was() {
    let rig = Rig::faulty(NVLINK, [Fault::pinned_limit(MIB as u64)]);
    let mut elements = random(2 * MIB);
    let before = elements.clone();
    assert!(matches!(
        rig.pin(0, &mut elements),
        Err(Error::OutOfPinnedMemory { .. })
    ));
    assert!(matches!(
        rig.pin(9, &mut elements),
        Err(Error::UnknownGpu { .. })
    ));
    assert!(elements == before);
}

#[test]
fn memory_is_unpinned_before_its_owner_is_dropped_and_can_be_pinned_again() {
    let rig = Rig::new(NVLINK);
    let mut dst = rig.alloc::<u8>(1, 70 * KIB).unwrap();
    let owner = Arc::new(random(dst.len()));
    // SAFETY: the clone keeps the memory, and nothing writes it.
    let pin = || unsafe { rig.pin_raw(0, owner.as_ptr().cast_mut(), owner.len(), owner.clone()) };
    let pinned = pin().unwrap();
    assert!(pin().unwrap_err().to_string().contains("pinned already"));
    rig.copy(&pinned, &mut dst).unwrap();
    drop(pinned);
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(pin().unwrap());
    // The caller's memory is never handed out as ours.
    rig.alloc_pinned::<u8>(0, owner.len())
        .unwrap()
        .as_mut_slice()
        .unwrap()
        .fill(1);
    assert!(rig.to_vec(&dst).unwrap() == *owner);
    rig.synchronize().unwrap();
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn only_pinned_memory_is_adopted() {
    const LEN: usize = 70 * KIB;
    let rig = Rig::new(NVLINK);
    let (src, mut sent) = filled(&rig, 1, LEN);
    let driver = rig.sim.driver();
    driver
        .set_current_context(driver.retain_primary(0).unwrap())
        .unwrap();
    let pointer = driver.allocate_pinned(LEN as u64, None, true).unwrap() as *mut u8;
    // SAFETY: the pinned memory is never freed, and what is refused is never used.
    let mut adopted = unsafe {
        assert!(rig.adopt_pinned(0, sent.as_mut_ptr(), LEN, ()).is_err());
        assert!(rig.adopt_pinned(0, pointer, LEN + 1, ()).is_err());
        assert!(
            rig.adopt_pinned(0, pointer.add(1).cast::<u32>(), 1, ())
                .is_err()
        );
        assert!(
            rig.adopt_pinned(0, std::ptr::null_mut::<u8>(), 1, ())
                .is_err()
        );
        rig.adopt_pinned(0, pointer, LEN, ()).unwrap()
    };
    let reversed = StridedMap::new(&[LEN])
        .unwrap()
        .source(LEN - 1, &[-1])
        .unwrap();
    rig.copy_strided(&src, &mut adopted, &reversed).unwrap();
    sent.reverse();
    assert!(adopted.into_vec().unwrap() == sent);
}
