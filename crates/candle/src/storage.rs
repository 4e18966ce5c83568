//! Allocates candle's storage, and lends it to gpuferry, whatever its dtype.

use candle_core::cuda::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Error, Result, Shape, Storage, Tensor, bail};
use gpuferry::bytemuck::{Pod, try_zeroed_vec};
use gpuferry::cudarc::driver::{CudaView, CudaViewMut};
use gpuferry::{Batch, BufferKey, StridedMap};

use crate::error::into_candle;
use crate::maps::packed_bits;

/// The storage of a result that is not yet a tensor. On a GPU it starts out uninitialised.
pub struct Output {
    /// `None` once it has been taken.
    storage: Option<Storage>,
    shape: Shape,
}

impl Output {
    pub fn new(dtype: DType, shape: &Shape, device: &Device) -> Result<Self> {
        let Some(len) = storage_len(dtype, shape) else {
            bail!("a tensor of shape {shape:?} is too large for any memory; move a smaller view");
        };
        Ok(Self {
            storage: Some(allocate(dtype, len, device)?),
            shape: shape.clone(),
        })
    }

    pub fn storage(&mut self) -> &mut Storage {
        self.storage.as_mut().expect("taking it consumes `self`")
    }

    pub fn into_storage(mut self) -> Storage {
        self.storage.take().expect("taking it consumes `self`")
    }

    pub fn into_tensor(self) -> Tensor {
        let shape = self.shape.clone();
        Tensor::from_storage(self.into_storage(), shape, BackpropOp::none(), false)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // cudarc frees on the per-thread stream of whichever context is current.
        if let Some(Storage::Cuda(storage)) = &self.storage {
            let _ = storage.device.cuda_stream().context().bind_to_thread();
        }
    }
}

/// `None` if its size overflows, as that of a broadcast view can.
fn storage_len(dtype: DType, shape: &Shape) -> Option<usize> {
    let mut count: usize = 1;
    for &dim in shape.dims() {
        count = count.checked_mul(dim)?;
    }
    match packed_bits(dtype) {
        Some(bits) => Some(count.checked_mul(bits)?.div_ceil(8)),
        None => count.checked_mul(dtype.size_in_bytes()).and(Some(count)),
    }
}

fn host_vec<T: Pod>(len: usize) -> Result<Vec<T>> {
    let Ok(elements) = try_zeroed_vec(len) else {
        bail!("the host has no room for {len} elements; free some memory, or move a smaller view");
    };
    Ok(elements)
}

fn unsupported() -> Error {
    Error::msg("gpuferry reaches only CUDA GPUs and the CPU; use `Tensor::to_device` for this move")
}

fn add_maps<T, S, D>(
    batch: &mut Batch,
    src: BufferKey<T, S>,
    dst: BufferKey<T, D>,
    maps: &[StridedMap],
) -> Result<()> {
    for map in maps {
        batch.copy_strided(src, dst, map).map_err(into_candle)?;
    }
    Ok(())
}

/// Storage to read, with the maps that say which of its elements go where.
pub type Part<'a> = (&'a Storage, Vec<StridedMap>);

/// Each name is a variant of `DType`, of `CpuStorage` and of `CudaStorageSlice`.
macro_rules! for_dtypes {
    ($($name:ident)*) => {
        fn allocate(dtype: DType, len: usize, device: &Device) -> Result<Storage> {
            match (dtype, device) {
                $(
                    (DType::$name, Device::Cpu) => Ok(Storage::Cpu(CpuStorage::$name(host_vec(len)?))),
                    (DType::$name, Device::Cuda(device)) => {
                        // SAFETY: an `Output` becomes a tensor only once a copy to all of it is queued.
                        let slice = CudaStorageSlice::$name(unsafe { device.alloc(len) }?);
                        Ok(Storage::Cuda(candle_core::CudaStorage { slice, device: device.clone() }))
                    }
                )*
                (_, Device::Metal(_)) => Err(unsupported()),
                _ => bail!("{dtype:?} is newer than this gpuferry-candle; update it, or use `Tensor::to_device`"),
            }
        }

        /// Adds the moves that fill `output` from these parts, which have its dtype.
        pub fn add_moves<'a>(batch: &mut Batch<'a>, parts: &[Part<'a>], output: &'a mut Output) -> Result<()> {
            macro_rules! add_parts {
                ($dtype:ident, $dst:expr) => {{
                    let dst = $dst;
                    for (storage, maps) in parts {
                        match storage {
                            Storage::Cpu(CpuStorage::$dtype(elements)) => {
                                let src = batch.host_source(elements);
                                add_maps(batch, src, dst, maps)?;
                            }
                            Storage::Cuda(candle_core::CudaStorage { slice: CudaStorageSlice::$dtype(slice), .. }) => {
                                let src = batch.source(slice);
                                add_maps(batch, src, dst, maps)?;
                            }
                            _ => return Err(unsupported()),
                        }
                    }
                    Ok(())
                }};
            }
            match output.storage() {
                Storage::Cpu(storage) => match storage {
                    $(CpuStorage::$name(elements) => add_parts!($name, batch.host_destination(elements)),)*
                },
                Storage::Cuda(storage) => match &mut storage.slice {
                    $(CudaStorageSlice::$name(slice) => add_parts!($name, batch.destination(slice)),)*
                },
                Storage::Metal(_) => Err(unsupported()),
            }
        }

        /// All the bytes of storage on a GPU.
        pub fn bytes(storage: &Storage) -> Result<CudaView<'_, u8>> {
            let Storage::Cuda(storage) = storage else {
                return Err(unsupported());
            };
            let view = match &storage.slice {
                // SAFETY: the elements have no padding, so they can be read as bytes.
                $(CudaStorageSlice::$name(slice) => unsafe { slice.transmute(slice.num_bytes()) },)*
            };
            Ok(view.expect("a slice holds its own bytes"))
        }

        pub fn bytes_mut(output: &mut Output) -> Result<CudaViewMut<'_, u8>> {
            let Storage::Cuda(storage) = output.storage() else {
                return Err(unsupported());
            };
            let view = match &mut storage.slice {
                // SAFETY: any bytes make valid elements.
                $(CudaStorageSlice::$name(slice) => unsafe { slice.transmute_mut(slice.num_bytes()) },)*
            };
            Ok(view.expect("a slice holds its own bytes"))
        }
    };
}
for_dtypes!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0);
