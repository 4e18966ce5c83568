//! Measured times, their file format, and how the planner looks them up.

use std::io::Read;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Route;
use super::request::{End, Memory, Place, Request};
use crate::error::{Error, Result};
use crate::topology::Topology;

const FORMAT_VERSION: u64 = 1;
const LARGEST_FILE: u64 = 64 << 20;
const HOST: &str = "host";

/// How long each route really takes on one machine, for the planner to follow in place of its
/// guesses. [`tune`](crate::diagnostics::tune) makes one, and
/// [`Builder::profile`](crate::Builder::profile) takes it.
///
/// It holds times only. Routes are probed whatever it says.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile(File);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format_version: u64,
    simulated: bool,
    cuda_version: u32,
    driver_version: Option<String>,
    /// UUIDs, here and below, so that renumbering the GPUs does no harm.
    gpus: Vec<String>,
    /// The GPUs that `nccl`, `relay` and `multipath` were allowed to use.
    via: Vec<String>,
    curves: Vec<Curve>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Curve {
    src: String,
    dst: String,
    route: String,
    /// Bytes and nanoseconds, by rising size.
    samples: Vec<(u64, u64)>,
}

fn bad<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::BadProfile { reason: reason.into() })
}

impl Profile {
    /// Reads what [`Profile::to_json`] wrote.
    ///
    /// # Errors
    /// [`Error::BadProfile`] if it is unreadable, damaged, over 64 MiB, or from a later release.
    pub fn read(reader: impl Read) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u64,
        }

        let mut bytes = Vec::new();
        reader
            .take(LARGEST_FILE + 1)
            .read_to_end(&mut bytes)
            .or_else(|error| bad(format!("it cannot be read ({error})")))?;
        if bytes.len() as u64 > LARGEST_FILE {
            return bad("it is larger than 64 MiB");
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let damaged = |error| Error::BadProfile {
            reason: format!("it is damaged, or is not a profile ({error})"),
        };
        let Version { format_version } = serde_json::from_str(&text).map_err(damaged)?;
        if format_version != FORMAT_VERSION {
            return bad(format!(
                "it has format version {format_version}, and this release reads version {FORMAT_VERSION}"
            ));
        }
        let file: File = serde_json::from_str(&text).map_err(damaged)?;
        for Curve { src, dst, route, samples } in &file.curves {
            let known = |end: &String| end == HOST || file.gpus.contains(end);
            let sane = samples.is_sorted_by(|a, b| a.0 < b.0)
                && samples.iter().all(|&(bytes, time)| bytes > 0 && time > 0);
            if !(known(src)
                && known(dst)
                && route.parse::<Route>().is_ok()
                && sane
                && !samples.is_empty())
            {
                return bad(format!(
                    "it is damaged: the times for {route:?} from {src:?} to {dst:?} make no sense"
                ));
            }
        }
        Ok(Self(file))
    }

    /// The profile as JSON, with a format version. Every later release will read it.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.0).expect("it is only strings and integers") + "\n"
    }

    pub(crate) fn new(topology: &Topology, via: &[usize]) -> Self {
        Self(File {
            format_version: FORMAT_VERSION,
            simulated: topology.is_simulated(),
            cuda_version: topology.cuda_version,
            driver_version: topology.driver_version.clone(),
            gpus: topology.gpus().iter().map(|gpu| gpu.uuid().to_string()).collect(),
            via: via.iter().map(|&gpu| topology.gpus()[gpu].uuid().to_string()).collect(),
            curves: Vec::new(),
        })
    }

    /// Ordinals are those of the topology that it was made with.
    pub(crate) fn add(&mut self, src: Place, dst: Place, route: Route, samples: Vec<(u64, u64)>) {
        let name = |place| {
            if let Place::Gpu(gpu) = place { self.0.gpus[gpu].clone() } else { HOST.into() }
        };
        self.0.curves.push(Curve {
            src: name(src),
            dst: name(dst),
            route: route.to_string(),
            samples,
        });
    }

    /// Checks that it was measured on this machine. GPUs that are hidden now do no harm.
    pub(crate) fn apply_to(&self, topology: &Topology) -> Result<Measurements> {
        let file = &self.0;
        if let Some(gpu) =
            topology.gpus().iter().find(|gpu| !file.gpus.contains(&gpu.uuid().to_string()))
        {
            return bad(format!(
                "it was measured on other GPUs, without GPU {} ({})",
                gpu.ordinal(),
                gpu.uuid()
            ));
        } else if file.simulated != topology.is_simulated() {
            return bad("one of it and this machine is simulated, and the other is not");
        } else if file.cuda_version != topology.cuda_version {
            return bad(format!(
                "it is stale: the driver was for CUDA version {}, and is now for {}",
                file.cuda_version, topology.cuda_version
            ));
        } else if let Some((then, now)) = file
            .driver_version
            .as_ref()
            .zip(topology.driver_version.as_ref())
            .filter(|(then, now)| then != now)
        {
            return bad(format!("it is stale: the driver was {then}, and is now {now}"));
        }
        let ordinals: HashMap<String, usize> =
            topology.gpus().iter().map(|gpu| (gpu.uuid().to_string(), gpu.ordinal())).collect();
        let place = |name: &String| {
            if name == HOST {
                Some(Place::Pinned)
            } else {
                ordinals.get(name).copied().map(Place::Gpu)
            }
        };
        let entry = |curve: &Curve| {
            Some((
                (place(&curve.src)?, place(&curve.dst)?, curve.route.parse().ok()?),
                curve.samples.clone(),
            ))
        };
        Ok(Measurements {
            via: file.via.iter().map(|uuid| ordinals.get(uuid).copied()).collect(),
            curves: file.curves.iter().filter_map(entry).collect(),
        })
    }
}

/// A profile, by this process's ordinals.
#[derive(Clone)]
pub(crate) struct Measurements {
    /// `None` for one that is now hidden.
    via: Vec<Option<usize>>,
    curves: HashMap<(Place, Place, Route), Vec<(u64, u64)>>,
}

impl Measurements {
    /// The time of the whole request, if it is just the kind that was measured.
    pub(super) fn seconds(&self, request: &Request, route: Route) -> Option<f64> {
        let &[dst] = &request.dsts[..] else { return None };
        let is_plain = |end| !matches!(end, End::Gpu(_, Memory::Pool(_) | Memory::Other));
        let then = self
            .via
            .iter()
            .filter(|&&gpu| gpu.is_none() || (gpu != request.src.gpu() && gpu != dst.gpu()));
        let same_relays = then.clone().count() == request.relays().count()
            && request.relays().all(|relay| then.clone().any(|&gpu| gpu == Some(relay)));
        let comparable =
            same_relays || !matches!(route, Route::Nccl | Route::Relay | Route::Multipath);
        let samples = self.curves.get(&(request.src.place(), dst.place(), route));
        let samples = samples.filter(|_| {
            comparable && request.scatter.is_none() && is_plain(request.src) && is_plain(dst)
        })?;

        let point = |&(bytes, nanoseconds): &(u64, u64)| (bytes as f64, nanoseconds as f64 / 1e9);
        let (bytes, above) = (
            request.bytes as f64,
            samples.partition_point(|sample| sample.0 < request.bytes as u64),
        );
        Some(
            match (
                above.checked_sub(1).map(|below| point(&samples[below])),
                samples.get(above).map(point),
            ) {
                (Some((small, quick)), Some((large, slow))) => {
                    quick + (slow - quick) * (bytes - small) / (large - small)
                }
                (Some((largest, seconds)), None) => seconds + (bytes - largest) / top_rate(samples),
                (None, smallest) => smallest?.1,
            },
        )
    }

    /// The rate of the link itself, from which paths over it can be estimated.
    pub(super) fn link_rate(&self, from: Place, to: Place) -> Option<f64> {
        let samples = [Route::Direct, Route::Local]
            .iter()
            .find_map(|&route| self.curves.get(&(from, to, route)))?;
        Some(top_rate(samples))
    }
}

/// The rate of the bytes that the largest sample adds, which leaves the fixed costs out. Noise
/// can make that absurd, so it is held near the sample's own rate.
fn top_rate(samples: &[(u64, u64)]) -> f64 {
    let rate = |bytes: u64, nanoseconds: u64| bytes as f64 / nanoseconds as f64 * 1e9;
    match *samples {
        [.., (small, quick), (large, slow)] => rate(large - small, slow.saturating_sub(quick))
            .clamp(rate(large, slow), 1.5 * rate(large, slow)),
        [(bytes, nanoseconds)] => rate(bytes, nanoseconds),
        [] => unreachable!("a curve has samples"),
    }
}
