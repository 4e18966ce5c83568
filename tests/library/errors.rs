//! What a program can read from an error.

use gpuferry::sim::{Call, Fault, Target};
use gpuferry::{Error, Place, Route};

use crate::support::*;

fn facts(error: &Error) -> (Option<usize>, Option<Route>, bool) {
    (error.gpu(), error.route(), error.is_retryable())
}

#[test]
fn a_refusal_gives_its_places_and_each_routes_reason() {
    let rig = Rig::new(GEFORCE);
    let error = rig.with_route(Route::Direct).plan(7, 2, MIB).unwrap_err();
    assert_eq!(facts(&error), (Some(2), Some(Route::Direct), false));
    let Error::NoRoute {
        places, rejected, ..
    } = error
    else {
        panic!("{error}")
    };
    assert_eq!(*places, [Place::Gpu(7), Place::Gpu(2)]);
    assert!(matches!(&*rejected, [only] if only.route() == Route::Direct && !only.is_retryable()));

    let error = rig
        .with_route(Route::Staged)
        .plan(3, Place::Pinned, MIB)
        .unwrap_err();
    assert_eq!(facts(&error), (Some(3), Some(Route::Staged), false));
}

#[test]
fn a_failed_copy_gives_its_gpu_and_its_route() {
    let rig = Rig::new(NVLINK);
    let (src, mut dst) = (
        rig.alloc::<u8>(1, MIB).unwrap(),
        rig.alloc::<u8>(0, MIB).unwrap(),
    );
    rig.prepare(1, 0, MIB).unwrap();
    rig.sim.inject(Fault::fail(Call::MemcpyPeer, 999).times(1));
    assert_eq!(
        facts(&rig.copy(&src, &mut dst).unwrap_err()),
        (Some(1), Some(Route::Direct), false)
    );
    rig.sim.inject(Fault::hang(Target::Direct));
    let error = rig.copy(&src, &mut dst).unwrap().wait().unwrap_err();
    // A copy ends on its destination's GPU, with the comparison of its checksums.
    assert_eq!(facts(&error), (Some(0), Some(Route::Direct), true));
    rig.sim.repair();

    assert_eq!(
        facts(&rig.alloc::<u8>(1, 100 * GIB).unwrap_err()),
        (Some(1), None, true)
    );
    assert_eq!(facts(&src.view(..=MIB).unwrap_err()), (None, None, false));
}
