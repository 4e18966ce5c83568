#!/usr/bin/env python3
"""Compile each kernel file to PTX with NVRTC 12.0, so that every CUDA 12 driver can load it.

Needs no GPU, only `pip install 'nvidia-cuda-nvrtc-cu12==12.0.*'`.
With --check, fails if the committed PTX is not what the source gives.
"""

import ctypes
import importlib.util
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
OLDEST_GPU = b"--gpu-architecture=compute_50"


def load_nvrtc() -> ctypes.CDLL:
    package = importlib.util.find_spec("nvidia.cuda_nvrtc")
    if package is None or not package.submodule_search_locations:
        sys.exit("NVRTC is missing: pip install 'nvidia-cuda-nvrtc-cu12==12.0.*'")
    folder = Path(list(package.submodule_search_locations)[0]) / "lib"
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_source(source: Path) -> str:
    nvrtc = load_nvrtc()
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )
    options = (ctypes.c_char_p * 2)(OLDEST_GPU, b"--include-path=" + bytes(HERE))
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(output(nvrtc, program, "ProgramLog"))
    return output(nvrtc, program, "PTX")


def main() -> None:
    for source in sorted(HERE.glob("*.cu")):
        ptx, committed = compile_source(source), source.with_suffix(".ptx")
        if "--check" not in sys.argv:
            committed.write_text(ptx)
        elif committed.read_text() != ptx:
            sys.exit(f"{committed.name} is out of date: run {Path(__file__).name} and commit it")


if __name__ == "__main__":
    main()
