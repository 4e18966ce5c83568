"""Real PyTorch on the CPU, as a host end and for what `gpuferry.torch` does besides copying."""

import pytest
import torch
from support import filled, noise

import gpuferry
import gpuferry.torch

DTYPES = ["uint8", "int64", "bfloat16", "float16", "float64", "complex64", "float8_e4m3fn"]


def random_tensor(shape, dtype=torch.float32):
    return torch.from_numpy(noise((*shape, dtype.itemsize))).view(dtype).squeeze(-1)


def bits(tensor):
    return (
        tensor.detach()
        .resolve_conj()
        .resolve_neg()
        .contiguous()
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


class ThroughAGpu:
    """Makes each copy by way of a simulated GPU, since here both ends are on the CPU."""

    def __init__(self, ferry):
        self.ferry, self.batches = ferry, []

    def copy(self, src, dst):
        self.copy_many([(src, dst)])

    def copy_many(self, pairs):
        self.batches.append(len(pairs))
        for src, dst in pairs:
            self.ferry.copy(filled(self.ferry, 0, src), dst)


@pytest.fixture
def through_a_gpu(simulated, monkeypatch):
    monkeypatch.setattr(gpuferry.torch, "_is_for_gpuferry", lambda tensor, device: True)
    return ThroughAGpu(simulated)


@pytest.mark.parametrize("name", DTYPES)
def test_strided_tensors_of_every_dtype_are_host_ends(simulated, name):
    dtype = getattr(torch, name)
    sent = random_tensor((5, 6, 7), dtype).permute(2, 0, 1)[1:, ::2]
    out = random_tensor((6, 3, 6), dtype).transpose(0, 2)
    simulated.copy(filled(simulated, 0, sent), out)
    assert bits(out) == bits(sent)


def test_lazy_views_and_parameters_are_read_as_they_appear(simulated):
    numbers = torch.randn(8, dtype=torch.complex64)
    for sent in (numbers.conj(), numbers.conj().imag, torch.nn.Parameter(torch.randn(8))):
        out = bytearray(sent.nbytes)
        simulated.copy(filled(simulated, 0, sent), out)
        assert out == bits(sent)


def test_autograd_notices_a_saved_tensor_that_was_overwritten(simulated):
    weight = torch.randn(4, requires_grad=True)
    loss = (weight * weight).sum()
    simulated.copy(simulated.alloc(0, 16), weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_are_not_plain_memory_are_refused(simulated):
    buffer = simulated.alloc(0, 16)
    for tensor, cause in [
        (torch.empty(4, device="meta"), "on the device meta"),
        (torch.randn(4).to_sparse(), "sparse"),
        (torch.randn(2, dtype=torch.complex64).conj(), "lazy conjugate"),
        (torch.randn(1).expand(4), "overlap"),
    ]:
        with pytest.raises(gpuferry.ArgumentError, match=cause):
            simulated.copy(buffer, tensor)


def test_what_touches_no_gpu_is_left_to_pytorch():
    tensor = torch.randn(3)
    assert gpuferry.torch.to(tensor, "cpu") is tensor
    assert gpuferry.torch.to(tensor, "meta").is_meta
    assert gpuferry.torch.state_dict_to({"weight": tensor}, "meta")["weight"].is_meta
    assert gpuferry.torch._default is None


def test_gradients_flow_back_and_the_memory_format_is_kept(through_a_gpu):
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    moved = gpuferry.torch.to(images, "cpu", ferry=through_a_gpu)
    assert moved.data_ptr() != images.data_ptr() and moved.stride() == images.stride()
    moved.square().sum().backward()
    assert torch.equal(images.grad, 2 * images) and through_a_gpu.batches == [1, 1]


def test_a_state_dict_moves_as_one_batch_and_loads(through_a_gpu):
    def new_model():
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
        )
        model[2].weight = model[0].weight
        return model

    model, other = new_model(), new_model()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).square().sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": [optimizer.state_dict()], "epoch": 3}
    moved = gpuferry.torch.state_dict_to(state, "cpu", ferry=through_a_gpu)

    assert len(through_a_gpu.batches) == 1
    torch.testing.assert_close(moved, state, rtol=0, atol=0)
    assert moved["model"]["0.weight"] is moved["model"]["2.weight"]
    assert moved["model"]["0.bias"].data_ptr() != model[0].bias.data_ptr()
    assert moved["model"]._metadata == state["model"]._metadata
    other.load_state_dict(moved["model"])
    assert torch.equal(other[1].running_mean, model[1].running_mean)
