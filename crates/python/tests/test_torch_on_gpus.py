"""CUDA PyTorch itself. It needs a real GPU, and moves between two if there are two."""

import os
import subprocess
import sys

import pytest
import torch

from gpuferry.torch import all_reduce, default_ferry, state_dict_to, to

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA PyTorch")
# About 50 ms, so that a copy which does not wait for a stream runs ahead of it.
DELAY_CYCLES = 100_000_000


@pytest.fixture
def devices():
    """A source and a destination. With one GPU, the destination is the CPU."""
    return torch.device("cuda", torch.cuda.device_count() - 1), torch.device(
        "cuda:0" if torch.cuda.device_count() > 1 else "cpu"
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
def test_views_arrive_as_pytorchs_own_copy_gives_them(devices, dtype):
    here, there = devices
    base = torch.randn(33, 65, 129).mul(2).round().to(dtype)
    for view in (base, base.permute(2, 0, 1), base[1:, ::2, 3:], base[0, 0, 0], base[:0]):
        for source in (view, view.pin_memory()):
            assert torch.equal(to(to(source, here), there).cpu(), view)


def test_it_follows_side_streams_and_survives_the_caching_allocator(devices):
    here, there = devices
    expected = torch.randn(8 << 20)
    original = expected.to(here)
    to(original, there)
    torch.cuda.synchronize(here)
    for _ in range(5):
        with torch.cuda.stream(torch.cuda.Stream(0)), torch.cuda.stream(torch.cuda.Stream(here)):
            torch.cuda._sleep(DELAY_CYCLES)
            src = original * 2
            with torch.cuda.device(0):
                moved = to(src, there)
            del src
            torch.randn_like(original)
            assert torch.equal((moved / 2).cpu(), expected)


def test_gradients_state_dicts_and_all_reduce(devices):
    here, there = devices
    weight = torch.randn(100, device=here, requires_grad=True)
    to(weight, there).square().sum().backward()
    assert torch.equal(weight.grad, 2 * weight)

    state = torch.nn.TransformerEncoderLayer(64, 4).state_dict()
    moved = state_dict_to(state_dict_to(state, here), there)
    torch.testing.assert_close(moved, state, rtol=0, atol=0, check_device=False)

    inputs = [torch.randn(1001) for _ in range(torch.cuda.device_count())]
    members = [each.to(gpu) for gpu, each in enumerate(inputs)]
    all_reduce(members)
    assert all(torch.equal(each.cpu(), sum(inputs)) for each in members)


def test_pytorch_takes_our_buffers():
    ferry, sent = default_ferry(), torch.randn(1000)
    buffer = ferry.alloc(0, sent.nbytes)
    ferry.copy(sent, buffer)
    for tensor in (torch.from_dlpack(buffer), torch.as_tensor(buffer, device="cuda:0")):
        assert torch.equal(tensor.view(torch.float32).cpu(), sent)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_other_allocators(setting):
    command = [sys.executable, "-m", "pytest", __file__, "-k", "not the_other_allocators"]
    subprocess.run(
        command, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}, check=True, timeout=600
    )
