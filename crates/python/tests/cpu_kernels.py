"""Makes PyTorch's CUDA operators compute on the stand-in, where kernels do nothing.

Each operator runs on the CPU. Its operands travel by plain copies on the current stream, so the
race checker sees what the operator touches. Each copy also waits for that stream, which can hide a
race, so tests of ordering use plain copies alone.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
WITHOUT_KERNELS = {
    aten._local_scalar_dense,
    aten._pin_memory,
    aten._unsafe_view,
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.is_pinned,
    aten.is_set_to,
    aten.new_empty,
    aten.new_empty_strided,
    aten.record_stream,
    aten.resize_,
    aten.set_,
}
INFERRED_DIRECTION = 4
# Each of these turns an operator into others on plain tensors.
WRAPPERS = ("DTensor", "AsyncCollectiveTensor")


def span(tensor):
    """The elements from its first to its last."""
    reaches = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((count - 1) * stride for count, stride in reaches)


def transfer(dst, src):
    """Copies between two tensors with the same strides, of which one is on a GPU."""
    runtime = ctypes.CDLL("libcudart.so.12")
    with torch.cuda.device((dst if dst.is_cuda else src).device):
        stream = torch.cuda.current_stream()
        assert not runtime.cudaMemcpyAsync(
            ctypes.c_void_p(dst.data_ptr()),
            ctypes.c_void_p(src.data_ptr()),
            ctypes.c_size_t(span(dst) * dst.element_size()),
            INFERRED_DIRECTION,
            ctypes.c_void_p(stream.cuda_stream),
        )
        stream.synchronize()


def is_plain_copy(dst, src):
    is_plain = all(
        each.is_contiguous() and not (each.is_conj() or each.is_neg()) for each in (dst, src)
    )
    return is_plain and (dst.dtype, dst.shape) == (src.dtype, src.shape)


def needs_no_kernel(operator, args):
    return (
        operator.is_view
        or "c10d" in operator.namespace
        or operator.namespace == "inductor"
        or operator.overloadpacket in WITHOUT_KERNELS
        or torch.Tag.inplace_view in operator.tags
        or (operator is aten.copy_.default and is_plain_copy(*args[:2]))
    )


def twin_on_cpu(tensor):
    twin = torch.empty(span(tensor), dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
    transfer(twin, tensor)
    twin = twin.conj() if tensor.is_conj() else twin
    return twin._neg_view() if tensor.is_neg() else twin


def written_operands(operator, args, kwargs):
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name))


class CpuKernels(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(each.__name__ in WRAPPERS for each in types):
            return NotImplemented
        if str(operator) == "fsdp.all_gather_copy_in.default":
            # Its result aliases its input, which its schema does not say.
            collectives = torch.distributed.fsdp._fully_shard._fsdp_collectives
            with self:
                return collectives.all_gather_copy_in_cuda(*args, **kwargs)
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operator.decompose(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        devices = [kwargs.get("device"), *(each.device for each in tensors)]
        gpus = [device for device in devices if device and device.type == "cuda"]
        if not gpus or needs_no_kernel(operator, args):
            return operator(*args, **kwargs)

        twins = {id(each): twin_on_cpu(each) if each.is_cuda else each for each in tensors}
        cpu_args, cpu_kwargs = tree_map(lambda each: twins.get(id(each), each), (args, kwargs))
        if kwargs.get("device"):
            cpu_kwargs["device"] = torch.device("cpu")
        cpu_kwargs.pop("non_blocking", None)
        result = operator(*cpu_args, **cpu_kwargs)
        for operand in written_operands(operator, args, kwargs):
            if isinstance(operand, torch.Tensor) and operand.is_cuda:
                if operand.shape != twins[id(operand)].shape:
                    operand.resize_(twins[id(operand)].shape)
                transfer(operand, twins[id(operand)])

        originals = {id(twins[id(each)]): each for each in tensors}
        device = kwargs.get("device") or gpus[0]

        def back(value):
            if not isinstance(value, torch.Tensor) or device.type == "cpu":
                return value
            if id(value) in originals:
                return originals[id(value)]
            tensor = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=device
            )
            transfer(tensor, value)
            return tensor

        return tree_map(back, result)
