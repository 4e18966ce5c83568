//! The `[host]` table: where a host differs from the published machines.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::size::exact_size;
use crate::machine::error::quoted;
use crate::machine::limits;
use crate::machine::wiring::{Host, WriteCache};

const SHARES: RangeInclusive<f64> = 0.01..=1.0;
const GBS: RangeInclusive<f64> = 0.001..=10_000.0;
const CACHE_BYTES: RangeInclusive<u64> = 1 << 10..=16 << 30;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct HostEntry {
    duplex_upload: Option<f64>,
    duplex_download: Option<f64>,
    write_cache: Option<String>,
    uncached_download_gbs: Option<f64>,
    cross_socket_peer_gbs: Option<f64>,
    cross_socket_host_gbs: Option<f64>,
    cross_socket_driver_gbs: Option<f64>,
    emulated_bridges: Option<bool>,
    idle_links: Option<bool>,
}

fn checked(
    key: &str,
    value: Option<f64>,
    range: RangeInclusive<f64>,
) -> Result<Option<f64>, String> {
    value
        .map(|value| limits::within(key, value, range))
        .transpose()
}

fn cache_bytes(text: &str) -> Result<u64, String> {
    match text.parse::<bytesize::ByteSize>() {
        Ok(size) if CACHE_BYTES.contains(&size.as_u64()) => Ok(size.as_u64()),
        _ => Err(format!(
            "write_cache is {}; give 1KiB to 16GiB, written like \"5MiB\"",
            quoted(text)
        )),
    }
}

impl HostEntry {
    pub fn build(&self) -> Result<Host, String> {
        let uncached_gbs = checked("uncached_download_gbs", self.uncached_download_gbs, GBS)?;
        let write_cache = match (&self.write_cache, uncached_gbs) {
            (Some(size), Some(uncached_gbs)) => Some(WriteCache {
                bytes: cache_bytes(size)?,
                uncached_gbs,
            }),
            (None, None) => None,
            _ => return Err("write_cache and uncached_download_gbs go together; give both".into()),
        };
        Ok(Host {
            duplex_upload: checked("duplex_upload", self.duplex_upload, SHARES)?,
            duplex_download: checked("duplex_download", self.duplex_download, SHARES)?,
            write_cache,
            cross_socket_peer_gbs: checked(
                "cross_socket_peer_gbs",
                self.cross_socket_peer_gbs,
                GBS,
            )?,
            cross_socket_host_gbs: checked(
                "cross_socket_host_gbs",
                self.cross_socket_host_gbs,
                GBS,
            )?,
            cross_socket_driver_gbs: checked(
                "cross_socket_driver_gbs",
                self.cross_socket_driver_gbs,
                GBS,
            )?,
            emulated_bridges: self.emulated_bridges.unwrap_or(false),
            idle_links: self.idle_links.unwrap_or(false),
        })
    }

    /// `None` for a host that is like the published ones.
    pub fn describing(host: &Host) -> Option<Self> {
        (*host != Host::default()).then(|| Self {
            duplex_upload: host.duplex_upload,
            duplex_download: host.duplex_download,
            write_cache: host.write_cache.map(|cache| exact_size(cache.bytes)),
            uncached_download_gbs: host.write_cache.map(|cache| cache.uncached_gbs),
            cross_socket_peer_gbs: host.cross_socket_peer_gbs,
            cross_socket_host_gbs: host.cross_socket_host_gbs,
            cross_socket_driver_gbs: host.cross_socket_driver_gbs,
            emulated_bridges: host.emulated_bridges.then_some(true),
            idle_links: host.idle_links.then_some(true),
        })
    }
}
