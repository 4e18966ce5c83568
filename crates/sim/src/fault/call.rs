//! The entry points that a fault can strike.

macro_rules! calls {
    ($($variant:ident $name:literal $($note:literal)?,)*) => {
        /// An entry point of CUDA, NCCL or NVML.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $name, "`.", $(" ", $note)?)] $variant,)*
        }

        impl Call {
            pub(super) const NAMES: &[(Call, &str)] = &[$((Call::$variant, $name),)*];

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

calls! {
    Init "cuInit",
    DriverGetVersion "cuDriverGetVersion" "Can be given an answer.",
    DeviceCanAccessPeer "cuDeviceCanAccessPeer" "Can be given an answer: 0 or 1.",
    PrimaryCtxRetain "cuDevicePrimaryCtxRetain",
    CtxSetCurrent "cuCtxSetCurrent",
    CtxEnablePeerAccess "cuCtxEnablePeerAccess",
    CtxDisablePeerAccess "cuCtxDisablePeerAccess",
    StreamCreate "cuStreamCreate",
    StreamQuery "cuStreamQuery",
    StreamIsCapturing "cuStreamIsCapturing" "Can be given an answer: 0 or 1.",
    StreamWaitEvent "cuStreamWaitEvent",
    EventCreate "cuEventCreate",
    EventRecord "cuEventRecord",
    EventQuery "cuEventQuery",
    MemAlloc "cuMemAlloc",
    MemAllocAsync "cuMemAllocAsync",
    MemFree "cuMemFree",
    MemHostAlloc "cuMemHostAlloc" "Registering host memory counts as this too.",
    MemPoolSetAccess "cuMemPoolSetAccess",
    Memset "cuMemsetD8Async",
    Memcpy "cuMemcpyAsync" "Any copy within a GPU, or to or from the host.",
    MemcpyPeer "cuMemcpyPeerAsync",
    MemcpyBatch "cuMemcpyBatchAsync",
    ModuleLoad "cuModuleLoadData",
    LaunchKernel "cuLaunchKernel",
    NcclGetVersion "ncclGetVersion" "Can be given an answer.",
    NcclCommInit "ncclCommInitRankConfig" "A hang leaves it in progress for ever.",
    NcclSend "ncclSend",
    NcclRecv "ncclRecv",
    NcclCommAbort "ncclCommAbort",
    NvmlInit "nvmlInit",
    NvmlGetHandle "nvmlDeviceGetHandleByIndex",
    NvmlQuery "nvmlDeviceGet" "Any query of a device.",
    NvmlCurrentWidth "nvmlDeviceGetCurrPcieLinkWidth" "Can be given an answer.",
    NcclGetAsyncError "ncclCommGetAsyncError" "A hang leaves a group half launched.",
    Memcpy2D "cuMemcpy2DAsync",
    StreamBeginCapture "cuStreamBeginCapture",
    GraphInstantiate "cuGraphInstantiate",
    GraphLaunch "cuGraphLaunch",
    MemExport "cuMemExportToShareableHandle",
    MemImport "cuMemImportFromShareableHandle",
}

impl Call {
    /// Whether a capture forbids the call to threads that are not in relaxed mode. Allocating and
    /// querying are known to be forbidden, and the rest are assumed to be.
    pub(crate) fn is_unsafe_during_capture(self) -> bool {
        matches!(
            self,
            Self::EventQuery
                | Self::StreamQuery
                | Self::MemAlloc
                | Self::MemFree
                | Self::MemHostAlloc
                | Self::MemImport
                | Self::MemPoolSetAccess
                | Self::CtxEnablePeerAccess
                | Self::CtxDisablePeerAccess
                | Self::GraphInstantiate
        )
    }

    /// Whether the call may wait for running kernels, and so for ever behind one that spins.
    pub(crate) fn may_wait_for_kernels(self) -> bool {
        matches!(
            self,
            Self::MemAlloc
                | Self::MemFree
                | Self::MemHostAlloc
                | Self::MemImport
                | Self::MemPoolSetAccess
                | Self::Memset
                | Self::ModuleLoad
                | Self::GraphInstantiate
                | Self::StreamCreate
                | Self::CtxEnablePeerAccess
                | Self::CtxDisablePeerAccess
        )
    }
}
