"""Copies between two GPUs with cuda-bindings. With --race, it leaves out a wait."""

import ctypes
import random
import sys
from typing import Any

from cuda.bindings import driver as cu

SIZE = 3 << 20


def check(result: tuple[Any, ...]) -> Any:
    """Returns what a driver call answered, or raises its error."""
    code, *values = result
    if code != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(cu.cuGetErrorName(code)[1].decode())
    return values[0] if len(values) == 1 else values


def main() -> None:
    check(cu.cuInit(0))
    contexts, streams, buffers = [], [], []
    for gpu in (0, 1):
        contexts.append(check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(gpu)))))
        check(cu.cuCtxSetCurrent(contexts[gpu]))
        _, greatest = check(cu.cuCtxGetStreamPriorityRange())
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        streams.append(check(cu.cuStreamCreateWithPriority(flags, greatest)))
        assert check(cu.cuStreamGetPriority(streams[gpu])) == greatest < 0
        buffers.append(check(cu.cuMemAlloc(SIZE)))

    sent = random.randbytes(SIZE)
    check(cu.cuCtxSetCurrent(contexts[0]))
    outgoing, incoming = check(cu.cuMemAllocHost(SIZE)), check(cu.cuMemAllocHost(SIZE))
    ctypes.memmove(outgoing, sent, SIZE)
    uploaded = check(cu.cuEventCreate(0))
    check(cu.cuMemcpyHtoDAsync(buffers[0], outgoing, SIZE, streams[0]))
    check(cu.cuEventRecord(uploaded, streams[0]))

    check(cu.cuCtxSetCurrent(contexts[1]))
    if "--race" not in sys.argv:
        check(cu.cuStreamWaitEvent(streams[1], uploaded, 0))
    check(cu.cuMemcpyPeerAsync(buffers[1], contexts[1], buffers[0], contexts[0], SIZE, streams[1]))
    check(cu.cuMemcpyDtoHAsync(incoming, buffers[1], SIZE, streams[1]))
    check(cu.cuStreamSynchronize(streams[1]))
    assert ctypes.string_at(incoming, SIZE) == sent

    assert cu.cuArrayDestroy(0)[0] == cu.CUresult.CUDA_ERROR_NOT_SUPPORTED
    print("cuda-bindings copied from GPU 0 to GPU 1, and every byte is right.")


if __name__ == "__main__":
    main()
