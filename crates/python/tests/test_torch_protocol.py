"""Our side of CUDA PyTorch's protocol, against a model of it. The real one needs a real GPU."""

import pytest
from support import run_program

PROGRAM = """
    import torch_model
    torch_model.install(has_expandable_segments={})
    from torch_model import Tensor
    from gpuferry.torch import all_reduce, default_ferry, state_dict_to, to
    from support import RANDOM, eventually, noise, same

    def numbers():
        return RANDOM.integers(-1000, 1000, 3 << 18, "i4")

    def tensor(array, gpu):
        return Tensor(array, gpu).queue_write(array)

    # The second time round, no probe holds the copy back.
    for _ in range(2):
        sent, other = numbers(), numbers()

        # The destination gets memory that its stream is still writing.
        tensor(numbers(), 1)
        src = tensor(sent, 0)
        moved = to(src, 1)
        src.queue_write(numbers())
        assert same(moved.numpy(), sent)

        # A dropped source's memory is not the allocator's again until the copy is over.
        src = tensor(sent, 0)
        address, moved = src.address, to(src, 1)
        del src
        assert same(moved.numpy(), sent)
        default_ferry().synchronize()
        eventually(lambda: (address, sent.nbytes) in torch_model.gpus[0].free_blocks)

        state = state_dict_to({{"first": tensor(sent, 1), "second": tensor(other, 1)}}, 0)
        assert same(state["first"].numpy(), sent) and same(state["second"].numpy(), other)

        members = [tensor(sent, 0), tensor(other, 1)]
        all_reduce(members)
        assert all(same(each.numpy(), sent + other) for each in members)
    print("right")
"""


@pytest.mark.parametrize("has_expandable_segments", [False, True])
def test_copies_follow_current_streams(ferry, has_expandable_segments):
    assert run_program(PROGRAM.format(has_expandable_segments)) == "right\n"
