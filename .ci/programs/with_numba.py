"""Copies between two GPUs with numba-cuda."""

import numpy as np
from numba import cuda


def main() -> None:
    sent = np.random.default_rng().integers(0, 1 << 32, size=1 << 20, dtype=np.uint32)
    with cuda.gpus[0]:
        src = cuda.to_device(sent)
        cuda.synchronize()
    with cuda.gpus[1]:
        before = cuda.current_context().get_memory_info()
        dst = cuda.device_array_like(sent)
        assert before.free - cuda.current_context().get_memory_info().free == sent.nbytes
        dst.copy_to_device(src)
        assert np.array_equal(dst.copy_to_host(), sent)
    print("numba-cuda copied from GPU 0 to GPU 1, and every byte is right.")


if __name__ == "__main__":
    main()
