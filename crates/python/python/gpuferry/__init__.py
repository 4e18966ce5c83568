"""Moves data between GPUs by the fastest route that it has seen deliver the right bytes.

>>> ferry = Ferry(machine="dual-socket-8x3090")  # on real GPUs: Ferry()
>>> src, dst, out = ferry.alloc(7, 5), ferry.alloc(0, 5), bytearray(5)
>>> ferry.copy(b"hello", src).wait()
>>> ferry.copy(src, dst).wait()
>>> ferry.copy(dst, out).wait()
>>> out
bytearray(b'hello')

For PyTorch, import `gpuferry.torch`. For a program that uses NCCL, see `gpuferry.nccl`.
"""

from ._errors import (
    ArgumentError,
    CancelledError,
    CorruptedError,
    Error,
    GroupEndedError,
    NoDriverError,
    NoRouteError,
    OutOfMemoryError,
    TimedOutError,
)
from ._native import (
    Buffer,
    Ferry,
    Gpu,
    Group,
    Plan,
    Receipt,
    Simulator,
    Topology,
    __version__,
    presets,
)

__all__ = [
    "ArgumentError",
    "Buffer",
    "CancelledError",
    "CorruptedError",
    "Error",
    "Ferry",
    "Gpu",
    "Group",
    "GroupEndedError",
    "NoDriverError",
    "NoRouteError",
    "OutOfMemoryError",
    "Plan",
    "Receipt",
    "Simulator",
    "TimedOutError",
    "Topology",
    "__version__",
    "presets",
]
