//! Measuring every route, for the planner to follow.

use super::Trial;
use crate::api::{Builder, Ferry};
use crate::error::Result;
use crate::plan::{Place, Profile, Route};

/// Closest where the routes trade places. Larger copies go on at the rate between the last two.
const SIZES: [usize; 6] = [4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 24 << 20];

/// Times every route between each ordered pair of `gpus`, and between each and the host, at a
/// range of sizes. `via` is as for [`Ferry::with_via`], and `progress` gets the steps done and
/// their total. A route that fails, or delivers a wrong byte, is left out.
///
/// Run it on an idle machine.
///
/// # Errors
/// If the machine cannot be opened, a GPU is unknown or cannot copy to and from the host, or the
/// driver fails for good.
pub fn tune(
    settings: &Builder,
    gpus: &[usize],
    via: &[usize],
    mut progress: impl FnMut(usize, usize),
) -> Result<Profile> {
    let ferry =
        settings.clone().without_profile().verify(false).build()?.with_via(via.iter().copied())?;
    gpus.iter().try_for_each(|&gpu| ferry.prepare(Place::Pinned, gpu, 1).map(drop))?;
    let mut pairs = Vec::new();
    for (index, &gpu) in gpus.iter().enumerate() {
        pairs.extend(
            gpus[..index]
                .iter()
                .map(|&other| Place::Gpu(other))
                .chain([Place::Pinned])
                .map(|other| (other, Place::Gpu(gpu))),
        );
    }

    let mut profile = Profile::new(ferry.topology(), &ferry.choices.via);
    for (done, &(a, b)) in pairs.iter().enumerate() {
        progress(done, pairs.len());
        for (src, dst) in [(a, b), (b, a)] {
            // Where a peer link is possible the driver's copy is never the choice.
            let is_candidate = |route: Route| {
                route != Route::Driver
                    || !matches!((src, dst), (Place::Gpu(a), Place::Gpu(b)) if ferry.topology().peer_access(a, b) || ferry.topology().peer_access(b, a))
            };
            for &route in Route::ALL.iter().filter(|&&route| is_candidate(route)) {
                if let Some(samples) = curve(&ferry.with_route(route), src, dst)? {
                    profile.add(src, dst, route, samples);
                }
            }
        }
        // Each communicator holds hundreds of megabytes on its GPUs.
        ferry.engine.close_communicators()?;
    }
    progress(pairs.len(), pairs.len());
    Ok(profile)
}

fn curve(ferry: &Ferry, src: Place, dst: Place) -> Result<Option<Vec<(u64, u64)>>> {
    if ferry.plan(src, dst, SIZES[0]).is_err() {
        return Ok(None);
    }
    let mut samples = Vec::new();
    for bytes in SIZES {
        match Trial::new(src, dst, bytes).run(ferry) {
            Ok(measured) if measured.verified => {
                samples.push((bytes as u64, measured.time.as_nanos().max(1) as u64))
            }
            Err(error) if error.is_fatal() => return Err(error),
            outcome => {
                tracing::warn!(%src, %dst, route = ?ferry.choices.route, error = ?outcome.err(), "a route is left out of the profile: it failed, or delivered wrong bytes");
                return Ok(None);
            }
        }
    }
    Ok(Some(samples))
}
