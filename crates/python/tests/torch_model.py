"""The little of CUDA PyTorch that `gpuferry.torch` meets, over the driver API.

It has what makes PyTorch hard to copy for: a current stream for each device, an allocator that
reuses memory at once, expandable segments, and an export that refuses a device that is not current.
"""

import ctypes
import sys
import types

import numpy
from cuda.bindings import driver as cu
from support import capsule

PAGE = 2 << 20


def check(result):
    code, *values = result
    assert code == cu.CUresult.CUDA_SUCCESS, code
    return values[0] if values else None


class Device:
    type = "cuda"

    def __init__(self, device):
        self.index = getattr(device, "index", device)

    def __eq__(self, other):
        return self.index == other.index

    def __hash__(self):
        return self.index


class Gpu:
    def __init__(self, ordinal, has_expandable_segments):
        self.ordinal, self.has_expandable_segments = ordinal, has_expandable_segments
        self.context = check(cu.cuDevicePrimaryCtxRetain(ordinal))
        self.make_current()
        self.stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.free_blocks = []

    def make_current(self):
        check(cu.cuCtxSetCurrent(self.context))

    def allocate(self, nbytes):
        for block in self.free_blocks:
            if block[1] == nbytes:
                self.free_blocks.remove(block)
                return block[0]
        self.make_current()
        if not self.has_expandable_segments:
            return int(check(cu.cuMemAlloc(nbytes)))

        # The tensor starts inside one mapping and ends in another, which no peer may access.
        size = (nbytes // PAGE + 2) * PAGE
        base = int(check(cu.cuMemAddressReserve(size, 0, 0, 0)))
        properties, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type, location.id = (
                cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE,
                self.ordinal,
            )
        for offset in range(0, size, PAGE):
            check(
                cu.cuMemMap(base + offset, PAGE, 0, check(cu.cuMemCreate(PAGE, properties, 0)), 0)
            )
        check(cu.cuMemSetAccess(base, size, [access], 1))
        return base + PAGE - 512


gpus = []


class Tensor:
    layout = "strided"
    is_quantized = is_nested = False

    def __init__(self, like, ordinal):
        self.gpu, self.device = gpus[ordinal], Device(ordinal)
        self.like, self.dtype, self.shape = like, like.dtype, like.shape
        self.address = self.gpu.allocate(like.nbytes)

    def __del__(self):
        self.gpu.free_blocks.append((self.address, self.like.nbytes))

    def __dlpack__(self, **keywords):
        raise BufferError("its device is not current")

    def data_ptr(self):
        return self.address

    def stride(self):
        return self.like.strides

    def detach(self):
        return self

    def is_conj(self):
        return False

    is_neg = is_inference = is_conj

    def queue_write(self, array):
        """Stands for a kernel on the current stream."""
        self.gpu.make_current()
        pinned = check(cu.cuMemAllocHost(array.nbytes))
        ctypes.memmove(pinned, array.tobytes(), array.nbytes)
        check(cu.cuMemcpyHtoDAsync(self.address, pinned, array.nbytes, self.gpu.stream))
        return self

    def numpy(self):
        self.gpu.make_current()
        pinned = check(cu.cuMemAllocHost(self.like.nbytes))
        check(cu.cuMemcpyDtoHAsync(pinned, self.address, self.like.nbytes, self.gpu.stream))
        check(cu.cuStreamSynchronize(self.gpu.stream))
        return numpy.frombuffer(ctypes.string_at(pinned, self.like.nbytes), self.dtype)


class Function:
    @classmethod
    def apply(cls, *arguments):
        return cls.forward(types.SimpleNamespace(), *arguments)


def install(has_expandable_segments):
    """Makes `import torch` give this."""
    check(cu.cuInit(0))
    gpus.extend(Gpu(ordinal, has_expandable_segments) for ordinal in range(2))
    space = types.SimpleNamespace
    dlpack = space(
        to_dlpack=lambda each: capsule(each, (2, each.device.index), each.address, each.like)
    )
    torch = space(
        Tensor=Tensor,
        device=Device,
        strided="strided",
        empty_like=lambda tensor, device: Tensor(tensor.like, device.index),
        nn=space(Parameter=Tensor),
        utils=space(dlpack=dlpack),
        autograd=space(Function=Function, graph=space(increment_version=lambda tensor: None)),
        cuda=space(current_stream=lambda device: space(cuda_stream=int(gpus[device.index].stream))),
    )
    sys.modules.update({"torch": torch, "torch.utils": torch.utils, "torch.utils.dlpack": dlpack})
