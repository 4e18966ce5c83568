use gpuferry::{DeviceBuffer, Ferry, PinnedBuffer};

fn write_the_source(ferry: &Ferry, mut src: PinnedBuffer<u8>, dst: DeviceBuffer<u8>) {
    let _transfer = ferry.start(src, dst);
    let _ = src.as_mut_slice(); // E0382
}

fn free_the_destination(ferry: &Ferry, src: DeviceBuffer<u8>, dst: DeviceBuffer<u8>) {
    let _transfer = ferry.start(src, dst);
    drop(dst); // E0382
}

fn lend_a_view_that_could_be_forgotten(ferry: &Ferry, src: DeviceBuffer<u8>, dst: DeviceBuffer<u8>) {
    std::mem::forget(ferry.start(src.view(..).unwrap(), dst)); // E0597
}

fn main() {}
