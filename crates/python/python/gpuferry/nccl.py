"""`python -m gpuferry.nccl -- COMMAND...` runs a program that was written for NCCL on gpuferry."""

import argparse
import sys
from pathlib import Path

from . import Error, _native

LIBRARY = Path(__file__).with_name("libgpuferry_nccl.so")
"""The library that answers NCCL's C API, for a client that takes its path."""


def main() -> None:
    """Becomes the command, and returns only by exiting."""
    parser = argparse.ArgumentParser(
        prog="python -m gpuferry.nccl",
        usage="%(prog)s -- COMMAND...",
        description="Starts a program that was written for NCCL, with gpuferry in NCCL's place.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="passed on as it is")
    command = parser.parse_args().command
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("give a command after --")
    if not LIBRARY.is_file():
        sys.exit(f"error: there is no {LIBRARY}; install gpuferry's wheel again")
    try:
        _native.exec_with_nccl(LIBRARY, command[0], command[1:])
    except Error as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        remedy = "check its name, its permissions and PATH"
        sys.exit(f"error: cannot run {command[0]!r}: {error}; {remedy}")


if __name__ == "__main__":
    main()
