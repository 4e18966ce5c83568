"""Describes a PyTorch tensor to the native module."""

import torch
import torch.utils.dlpack

from ._errors import ArgumentError


def export(tensor: torch.Tensor, is_written: bool) -> tuple[object, int, bool]:
    """Returns a DLPack capsule, the current stream of the tensor's GPU, and whether it is pinned.

    `Tensor.__dlpack__` refuses a device that is not current, and cannot make the current stream
    wait for the copy. So the capsule is made without it, and the copy is ordered with that stream.
    """
    if tensor.device.type not in ("cpu", "cuda"):
        raise ArgumentError(
            f"a tensor is on the device {tensor.device}; give one on a CUDA device or the CPU"
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ArgumentError("a tensor is sparse, quantized or nested; give a dense one")
    if tensor.is_conj() or tensor.is_neg():
        if is_written:
            raise ArgumentError("a destination is a lazy conjugate or negation; give its base")
        tensor = tensor.resolve_conj().resolve_neg()
    if is_written and not tensor.is_inference():
        # Autograd then notices if it had saved the values that are overwritten.
        torch.autograd.graph.increment_version(tensor)

    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    if tensor.device.type == "cpu":
        return capsule, 0, torch.cuda.is_initialized() and tensor.is_pinned()
    return capsule, torch.cuda.current_stream(tensor.device).cuda_stream, False
