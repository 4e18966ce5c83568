"""on_cpu.py SCRIPT ARGS...: runs a script on the stand-in, with CUDA's operators on the CPU.

crates/python/tests must be on PYTHONPATH.
"""

import runpy
import sys

from cpu_kernels import CpuKernels

sys.argv = sys.argv[1:]
with CpuKernels():
    runpy.run_path(sys.argv[0], run_name="__main__")
