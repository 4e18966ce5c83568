//! A caller's `ncclConfig_t`. gpuferry reads only whether calls block, and keeps the rest for NVIDIA's library.

use std::ffi::{CStr, CString, c_int, c_uint};

use crate::failure::{Failure, Result};

const MAGIC: c_uint = 0xcafe_beef;
/// No release's is nearly so long.
const LONGEST: usize = 4096;
/// The words that point to strings: `netName` and `commName`.
const STRINGS: [usize; 2] = [4, 6];

/// How every release's begins.
#[repr(C)]
pub struct ConfigStart {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

/// A copy, since a call that does not block returns before NVIDIA's library is given it.
pub struct Config {
    pub blocks: bool,
    words: Vec<usize>,
    _strings: Vec<CString>,
}

impl Config {
    /// # Safety
    /// `config` is null, or is as long as it says, and its strings are null or terminated.
    pub unsafe fn read(config: *const ConfigStart) -> Result<Option<Self>> {
        // SAFETY: as the caller promises.
        let Some(start) = (unsafe { config.as_ref() }) else {
            return Ok(None);
        };
        if start.magic != MAGIC || !(size_of::<ConfigStart>()..=LONGEST).contains(&start.size) {
            return Err(Failure::argument(
                "the configuration has not been initialised; begin with NCCL_CONFIG_INITIALIZER",
            ));
        }
        let (count, mut strings) = (start.size / size_of::<usize>(), Vec::new());
        // SAFETY: as the caller promises.
        let mut words = unsafe { std::slice::from_raw_parts(config.cast(), count) }.to_vec();
        for index in STRINGS {
            if let Some(word @ 1..) = words.get_mut(index) {
                // SAFETY: as the caller promises.
                let string = unsafe { CStr::from_ptr(*word as *const _) }.to_owned();
                *word = string.as_ptr() as usize;
                strings.push(string);
            }
        }
        Ok(Some(Self {
            blocks: start.blocking != 0,
            words,
            _strings: strings,
        }))
    }

    pub fn as_ptr(&self) -> *const ConfigStart {
        self.words.as_ptr().cast()
    }
}
