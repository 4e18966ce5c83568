use gpuferry::{DeviceBuffer, Ferry};

fn overlap(ferry: &Ferry, buffer: &mut DeviceBuffer<u8>) {
    let src = buffer.view(..8).unwrap();
    let _ = ferry.copy(&src, &mut buffer.view_mut(4..12).unwrap()); // E0502
}

fn outlive_the_buffer(ferry: &Ferry, buffer: DeviceBuffer<u8>, dst: &mut DeviceBuffer<u8>) {
    let src = buffer.view(..).unwrap();
    drop(buffer); // E0505
    let _ = ferry.copy(&src, dst);
}

fn main() {}
