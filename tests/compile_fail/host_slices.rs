use gpuferry::{DeviceBuffer, Ferry, PinnedBuffer};

fn read_while_a_copy_writes(ferry: &Ferry, src: &DeviceBuffer<u8>, dst: &mut PinnedBuffer<u8>) -> u8 {
    let bytes = dst.as_slice().unwrap();
    let _ = ferry.copy(src, dst); // E0502
    bytes[0]
}

fn write_while_a_copy_reads(ferry: &Ferry, src: &mut PinnedBuffer<u8>, dst: &mut DeviceBuffer<u8>) {
    let bytes = src.as_mut_slice().unwrap();
    let _ = ferry.copy(src, dst); // E0502
    bytes[0] = 1;
}

fn main() {}
