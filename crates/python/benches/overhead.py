"""What a warm small copy costs in Python beyond the Rust call, on a stand-in that does nothing.

Install a release build, and run this from the checkout. It runs the library's own benchmark, which
also builds the stand-in, and then itself on that.
"""

import ctypes
import os
import re
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable

import gpuferry

SIZE = 1 << 20
TARGET_MICROSECONDS = 5


class WithArrayInterface:
    def __init__(self, buffer: gpuferry.Buffer) -> None:
        self.__cuda_array_interface__ = buffer.__cuda_array_interface__


def microseconds(call: Callable[[], object], count: int) -> float:
    return statistics.median(timeit.repeat(call, repeat=15, number=count)) / count * 1e6


def time_python(rust: float) -> None:
    ferry = gpuferry.Ferry()
    src, dst, other_src, other_dst = (ferry.alloc(gpu, SIZE) for gpu in (0, 1, 0, 1))
    interfaces = WithArrayInterface(other_src), WithArrayInterface(other_dst)
    ferry.copy(src, dst).wait()
    ferry.copy(*interfaces).wait()
    ferry.synchronize()

    ctypes.CDLL("libcuda.so.1").gpuferry_standin_do_nothing(1)
    ours = microseconds(lambda: ferry.copy(src, dst), 20_000)
    foreign = microseconds(lambda: ferry.copy(*interfaces), 2000)
    print("This CPU, on a stand-in driver that does nothing:")
    print(f"the Rust call, its own buffers:   {rust:5.1f} µs")
    print(f"Python, its own buffers:          {ours:5.1f} µs")
    print(f"Python, the CUDA array interface: {foreign:5.1f} µs")
    print(f"Python over Rust: {ours - rust:.1f} µs (target: at most {TARGET_MICROSECONDS})")


def main() -> None:
    if "GPUFERRY_STANDIN_MACHINE" in os.environ:
        time_python(float(sys.argv[1]))
        return
    report = subprocess.check_output(["cargo", "bench", "--bench", "overhead"], text=True)
    [nanoseconds] = re.findall(r"its own buffers +(\d+) ns", report)
    standin = ["cargo", "run", "--release", "--bin", "gpuferry", "--", "standin"]
    this = [sys.executable, __file__, str(int(nanoseconds) / 1000)]
    subprocess.run([*standin, "--machine", "2x3090-nvlink", "--", *this], check=True)


if __name__ == "__main__":
    main()
