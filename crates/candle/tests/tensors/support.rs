//! Random tensors, and a way to read any tensor that does not go through gpuferry.

use candle_core::cuda::CudaStorageSlice;
use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor};
use gpuferry::bytemuck::cast_slice;

pub const WHOLE_BYTE_DTYPES: [DType; 11] = [
    DType::U8,
    DType::U32,
    DType::I16,
    DType::I32,
    DType::I64,
    DType::BF16,
    DType::F16,
    DType::F32,
    DType::F64,
    DType::F8E4M3,
    DType::F8E8M0,
];
pub const PACKED_DTYPES: [DType; 3] = [DType::F4, DType::F6E2M3, DType::F6E3M2];

pub type NewDevice = fn(usize) -> Result<Device>;

/// On the per-thread default stream, and on a stream of its own with cudarc's events.
pub const DEVICE_KINDS: [NewDevice; 2] = [Device::new_cuda, Device::new_cuda_with_stream];

pub fn gpus<const N: usize>(new: NewDevice) -> [Device; N] {
    std::array::from_fn(|ordinal| new(ordinal).unwrap())
}

fn bits(dtype: DType) -> usize {
    match dtype {
        DType::F4 => 4,
        DType::F6E2M3 | DType::F6E3M2 => 6,
        _ => dtype.size_in_bytes() * 8,
    }
}

pub fn random(dtype: DType, dims: &[usize], device: &Device) -> Tensor {
    let mut bytes = vec![0; (dims.iter().product::<usize>() * bits(dtype)).div_ceil(8)];
    fastrand::fill(&mut bytes);
    from_bytes(&bytes, dtype, dims, device)
}

/// Waits for the upload, since cudarc may free the tensor on another GPU's default stream.
pub fn from_bytes(bytes: &[u8], dtype: DType, dims: &[usize], device: &Device) -> Tensor {
    let tensor = Tensor::from_raw_buffer(bytes, dtype, dims, device).unwrap();
    device.synchronize().unwrap();
    tensor
}

fn storage_bytes(storage: &Storage) -> Vec<u8> {
    macro_rules! read {
        ($($name:ident)*) => {
            match storage {
                $(Storage::Cpu(CpuStorage::$name(all)) => cast_slice(all).to_vec(),)*
                Storage::Cuda(storage) => match &storage.slice {
                    $(CudaStorageSlice::$name(all) => cast_slice(&storage.device.clone_dtoh(all).unwrap()).to_vec(),)*
                },
                Storage::Metal(_) => unreachable!(),
            }
        };
    }
    read!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
}

/// The bits of each element, row by row.
pub fn elements(tensor: &Tensor) -> Vec<u64> {
    let bytes = storage_bytes(&tensor.storage_and_layout().0);
    let width = bits(tensor.dtype());
    let mut elements = Vec::new();
    for index in tensor.strided_index() {
        let first_bit = index * width;
        let mut word = 0;
        for &byte in bytes[first_bit / 8..(first_bit + width).div_ceil(8)]
            .iter()
            .rev()
        {
            word = word << 8 | u64::from(byte);
        }
        elements.push((word >> (first_bit % 8)) & (u64::MAX >> (64 - width)));
    }
    elements
}

#[track_caller]
pub fn assert_is_copy(copy: &Tensor, original: &Tensor, device: &Device) {
    let case = format!(
        "{:?} {:?} to {device:?}",
        original.dtype(),
        original.layout()
    );
    assert!(copy.device().same_device(device), "{case}");
    assert_eq!(copy.dtype(), original.dtype(), "{case}");
    assert_eq!(copy.dims(), original.dims(), "{case}");
    assert!(copy.is_contiguous(), "{case}");
    assert!(elements(copy) == elements(original), "{case}");
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let Err(error) = result else {
        panic!("there was no error, and one about {words:?} was due");
    };
    assert!(error.to_string().contains(words), "{error}");
}
