//! CUDA's and NCCL's result codes, explained without calling either library.

use super::Code;

impl Code {
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NOT_READY: Self = Self(600);
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    pub const NOT_SUPPORTED: Self = Self(801);
    pub const CAPTURE_IMPLICIT: Self = Self(906);

    /// After one of these, CUDA cannot be used again in this process.
    pub fn is_sticky(self) -> bool {
        matches!(self.0, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }

    /// What the code means, and what to do about it.
    pub fn explanation(self) -> &'static str {
        match self.0 {
            1 => "invalid value; check any pointer or stream that was handed to gpuferry",
            2 => "out of memory; free some, or ask for less",
            3 => {
                "not initialised, as in a process forked after CUDA started; start workers with exec instead"
            }
            4 => "the driver is shutting down; finish GPU work before the process exits",
            34 => {
                "this libcuda is the toolkit's stub; take its `stubs` folder off LD_LIBRARY_PATH, and install the NVIDIA driver"
            }
            46 => {
                "the GPU is busy or in exclusive mode; use another, or see `nvidia-smi -q -d COMPUTE`"
            }
            100 => "no GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            101 => "no such GPU; check CUDA_VISIBLE_DEVICES",
            201 | 709 => {
                "the context is invalid or destroyed; do not reset a GPU while gpuferry uses it"
            }
            205 => {
                "mapping failed; the GPU's BAR1 may be too small, so try Resizable BAR in the firmware"
            }
            214 => "uncorrectable ECC error; restart the process, and reset the GPU",
            217 => "the pair has no peer access; use a route through the host",
            218 | 221 | 222 => {
                "the driver could not compile PTX; install the whole driver, with its JIT compiler"
            }
            220 | 226 => {
                "an NVLink or peer access fault; restart the process, and look for Xid lines in `dmesg`"
            }
            400 => "invalid handle; check that any stream handed to gpuferry is alive",
            700 => "illegal memory access by some kernel or copy; restart the process",
            711 => "too many peers; a GPU without NVSwitch can have eight",
            801 => "not supported by this GPU or driver; update the driver",
            802 => "the system is not ready; on an NVSwitch machine start nvidia-fabricmanager",
            803 | 804 => {
                "the driver's library and kernel module do not match; reboot, or remove cuda-compat"
            }
            900..=908 => "a graph capture is under way; copy before or after it",
            999 => "unknown error, as when a GPU falls off the bus; look for Xid lines in `dmesg`",
            _ if self.is_sticky() => "a kernel failed; restart the process",
            _ => "look the number up under CUresult in the CUDA driver manual",
        }
    }
}

pub(crate) const NCCL_IN_PROGRESS: i32 = 7;

/// How to come by an NCCL that gpuferry can use.
pub(crate) const NCCL_REMEDY: &str = "install 2.27.3 or later, as with `pip install -U nvidia-nccl-cu12`, and set GPUFERRY_NCCL_LIBRARY to its libnccl.so.2";

/// The major, minor and patch numbers in a version code, whose layout changed with 2.9.
pub(crate) fn nccl_release(code: u32) -> (u32, u32, u32) {
    let major = if code < 10_000 { 1000 } else { 10_000 };
    (code / major, code % major / 100, code % 100)
}

/// What an NCCL code means, and what to do about it.
pub(crate) fn nccl_explanation(code: i32) -> &'static str {
    match code {
        1 => {
            "a CUDA call inside NCCL failed, often for want of GPU memory; run with NCCL_DEBUG=WARN"
        }
        2 => {
            "a system call failed; in a container give /dev/shm more room (--shm-size=1g), and run with NCCL_DEBUG=WARN"
        }
        5 => {
            "invalid usage, such as two ranks on one GPU or ranks with different NCCL versions; run with NCCL_DEBUG=WARN"
        }
        6 => "a peer has exited or the network has failed; form a new group",
        _ => "run with NCCL_DEBUG=WARN to see why",
    }
}
