"""Moves PyTorch's tensors with gpuferry.

Each call is ordered with the current stream of every GPU that it touches, as PyTorch's own are. It
uses one `Ferry` for the process, unless it is given another.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from ._native import Ferry

__all__ = ["all_reduce", "default_ferry", "state_dict_to", "to"]

_Device: TypeAlias = torch.device | str | int
_State = TypeVar("_State")

_default: Ferry | None = None
_opening = threading.Lock()


def default_ferry() -> Ferry:
    """The Ferry that these calls use unless they are given one. The first call opens the GPUs."""
    global _default
    if _default is None:
        with _opening:
            _default = _default or Ferry()
    return _default


def to(tensor: torch.Tensor, device: _Device, *, ferry: Ferry | None = None) -> torch.Tensor:
    """As `tensor.to(device)`. Gradients flow back, by gpuferry too.

    What is not a dense tensor going to or from a GPU is left to `tensor.to`.
    """
    device = _resolve(device)
    if not _is_for_gpuferry(tensor, device):
        return tensor.to(device)
    moved: torch.Tensor = _Move.apply(tensor, device, ferry or default_ferry())
    return moved


def state_dict_to(state: _State, device: _Device, *, ferry: Ferry | None = None) -> _State:
    """A copy of a state dict, with its tensors moved as one batch and detached.

    It looks inside dicts, lists and tuples, as an optimizer's state needs. Tied weights stay tied.
    """
    target = _resolve(device)
    pairs: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_for_gpuferry(tensor, target):
            return tensor.detach().to(target)
        view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        identity = (tensor.device, tensor.data_ptr(), view)
        if identity not in pairs:
            pairs[identity] = (tensor, torch.empty_like(tensor, device=target))
        return pairs[identity][1]

    moved: _State = _map_tensors(state, move)
    if pairs:
        (ferry or default_ferry()).copy_many(pairs.values())
    return moved


def all_reduce(
    tensors: Sequence[torch.Tensor], op: str = "sum", *, ferry: Ferry | None = None
) -> None:
    """Replaces each tensor, one on each GPU, by their "sum", "min" or "max".

    All get the same bits. As with `torch.distributed.all_reduce`, autograd does not record it.
    """
    (ferry or default_ferry()).all_reduce(tensors, op=op)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, device: torch.device, ferry: Ferry) -> torch.Tensor:
        ctx.source = tensor.device
        ctx.ferry = ferry
        moved = torch.empty_like(tensor, device=device)
        ferry.copy(tensor, moved)
        return moved

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return to(gradient, ctx.source, ferry=ctx.ferry), None, None


def _resolve(device: _Device) -> torch.device:
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _is_for_gpuferry(tensor: torch.Tensor, device: torch.device) -> bool:
    kinds = {tensor.device.type, device.type}
    return (
        kinds in ({"cuda"}, {"cuda", "cpu"})
        and tensor.device != device
        # A subclass may keep its data anywhere.
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def _map_tensors(value: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, dict):
        # A copy keeps the class, and the `_metadata` that `load_state_dict` reads.
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = _map_tensors(item, move)
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, move) for item in value)
    return value
