"""Copies an array from the last GPU to the first, and all-reduces one over every GPU."""

import array
import random

import gpuferry


def open_gpus() -> gpuferry.Ferry:
    try:
        ferry = gpuferry.Ferry()
        if len(ferry.topology.gpus) > 1:
            return ferry
    except gpuferry.NoDriverError:
        pass
    print("There are not two GPUs here, so this runs on a simulated machine.")
    return gpuferry.Ferry(machine="dual-socket-8x3090")


def main() -> None:
    ferry = open_gpus()
    count = len(ferry.topology.gpus)
    sent = random.randbytes(16 << 20)
    received = bytearray(len(sent))
    src, dst = ferry.alloc(count - 1, len(sent)), ferry.alloc(0, len(sent))
    ferry.copy(sent, src)
    receipt = ferry.copy(src, dst)
    ferry.copy(dst, received).wait()
    assert received == sent
    print(f"GPU {src.gpu} to GPU {dst.gpu} by the {receipt.route} route: every byte is right.")

    partial = [ferry.alloc(gpu, 4) for gpu in range(count)]
    ferry.copy_many((array.array("f", [each.gpu]), each) for each in partial)
    ferry.all_reduce(partial, dtype="float32")
    total = array.array("f", [0])
    ferry.copy(partial[0], total).wait()
    assert total[0] == sum(range(count))
    print(f"The ordinals of {count} GPUs add up to {total[0]:.0f}.")


if __name__ == "__main__":
    main()
