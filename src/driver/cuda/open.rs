//! Finding libcuda, and starting it.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::time::Instant;

use libloading::Library;

use super::api::Api;
use crate::driver::Code;
use crate::driver::loader::describe;

const OLDEST_VERSION: i32 = 12_000;

pub(crate) struct Cuda {
    pub(super) api: &'static Api,
    pub(super) opened: Instant,
}

impl Cuda {
    /// The error says why CUDA cannot be used.
    pub fn open() -> Result<Self, String> {
        let cuda = Self::without_starting()?;
        initialize(cuda.api).map(|()| cuda)
    }

    /// It can only describe the system and load NCCL, until something else starts CUDA.
    pub fn without_starting() -> Result<Self, String> {
        Ok(Self {
            api: load()?,
            opened: Instant::now(),
        })
    }
}

/// Loads libcuda, once it is there to be loaded, without initialising it. The error says why
/// CUDA cannot be used.
pub(super) fn load() -> Result<&'static Api, String> {
    static API: OnceLock<Api> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    // SAFETY: this runs the initialisers of NVIDIA's driver, which ask nothing of the caller.
    let open = |name| unsafe { Library::new(name) };
    let library = open("libcuda.so.1")
        .or_else(|error| open("libcuda.so").map_err(|_| error))
        .map_err(|error| {
            format!(
                "{}; install the NVIDIA driver, or give the container a GPU",
                describe(&error)
            )
        })?;
    // SAFETY: the signatures are those of cuda.h, and a symbol's signature never changes.
    let api = unsafe { Api::resolve(library) }.map_err(|name| {
        format!("libcuda has no {name}; install a driver for CUDA 12.0 or later")
    })?;
    Ok(API.get_or_init(|| api))
}

fn initialize(api: &Api) -> Result<(), String> {
    // SAFETY: the flags must be zero.
    let code = Code(unsafe { (api.cuInit)(0) });
    if code == Code::STUB_LIBRARY {
        return Err(format!("{}: {}", path_of(api), code.at_start()));
    } else if code.0 != 0 {
        return Err(code.at_start());
    }
    let mut version = 0;
    // SAFETY: it writes one int.
    unsafe { (api.cuDriverGetVersion)(&mut version) };
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!(
            "the driver is for CUDA {major}.{minor}; install one for 12.0 or later"
        ));
    }
    Ok(())
}

fn path_of(api: &Api) -> String {
    // SAFETY: all zeros is a valid `Dl_info`, and the name that `dladdr` gives lives as long as
    // the library, which is never closed.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        match libc::dladdr(api.cuInit as *const _, &mut info) {
            0 => "libcuda".into(),
            _ => CStr::from_ptr(info.dli_fname)
                .to_string_lossy()
                .into_owned(),
        }
    }
}
