"""Copies between two GPUs with cuda-core, and launches a kernel in between."""

import ctypes
import random

from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, ObjectCode, launch

SIZE = 3 << 20
PTX = b".version 8.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n"


def main() -> None:
    first, second = Device(0), Device(1)
    first.set_current()
    here = first.create_stream()
    pinned = LegacyPinnedMemoryResource()
    outgoing, incoming = pinned.allocate(SIZE), pinned.allocate(SIZE)
    sent = random.randbytes(SIZE)
    ctypes.memmove(int(outgoing.handle), sent, SIZE)
    src = first.allocate(SIZE, stream=here)
    src.copy_from(outgoing, stream=here)
    launch(here, LaunchConfig(grid=1, block=32), ObjectCode.from_ptx(PTX).get_kernel("nothing"))

    second.set_current()
    there = second.create_stream()
    dst = second.allocate(SIZE, stream=there)
    there.wait(here)
    dst.copy_from(src, stream=there)
    dst.copy_to(incoming, stream=there)
    there.sync()

    assert (src.device_id, dst.device_id) == (0, 1)
    assert ctypes.string_at(int(incoming.handle), SIZE) == sent
    print("cuda-core copied from GPU 0 to GPU 1, and every byte is right.")


if __name__ == "__main__":
    main()
