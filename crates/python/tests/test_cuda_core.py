"""NVIDIA's cuda-core as the other side. On the stand-in, a missing wait gives wrong bytes."""

import concurrent.futures
import ctypes
import types

import pytest
from cuda.bindings import driver as cu
from cuda.core import Buffer, Device, LegacyPinnedMemoryResource
from cuda.core.utils import StridedMemoryView
from support import Interface, Producer, filled, inject, noise, read, repair, same

import gpuferry

SIZE = 3 << 20


def check(result):
    code, *values = result
    assert code == cu.CUresult.CUDA_SUCCESS, code
    return values[0] if values else None


class Gpu:
    """A GPU with a stream of its own, which does not synchronise with the default one."""

    def __init__(self, ordinal):
        self.device = Device(ordinal)
        self.device.set_current()
        self.stream = self.device.create_stream()
        self.pinned = []

    def pin(self, array):
        self.device.set_current()
        self.pinned.append(LegacyPinnedMemoryResource().allocate(array.nbytes))
        ctypes.memmove(int(self.pinned[-1].handle), array.tobytes(), array.nbytes)
        return self.pinned[-1]

    def allocate(self):
        self.device.set_current()
        return self.device.allocate(SIZE, stream=self.stream)

    def queue_write(self, buffer, array, stream=None):
        buffer.copy_from(self.pin(array), stream=stream or self.stream)

    def read(self, buffer, stream=None):
        stream, out = stream or self.stream, self.pin(noise(SIZE))
        buffer.copy_to(out, stream=stream)
        stream.sync()
        return ctypes.string_at(int(out.handle), SIZE)


@pytest.fixture
def gpus(ferry):
    gpus = Gpu(0), Gpu(1)
    yield gpus
    ferry.synchronize()
    for gpu in gpus:
        gpu.device.set_current()
        check(cu.cuCtxSynchronize())


def test_buffers_are_ordered_with_named_streams_both_ways(ferry, gpus):
    here, there = gpus
    sent = noise(SIZE)
    src, dst = here.allocate(), there.allocate()
    here.queue_write(src, sent)
    there.queue_write(dst, noise(SIZE))
    ferry.with_stream(here.stream).with_stream(there.stream).copy(src, dst)
    here.queue_write(src, noise(SIZE))
    assert there.read(dst) == sent.tobytes()


def test_buffers_are_ordered_with_the_default_stream_and_each_other(ferry, gpus):
    here, there = gpus
    sent = noise(SIZE)
    first, second, third = here.allocate(), there.allocate(), here.allocate()
    here.stream.sync()
    there.stream.sync()
    here.queue_write(first, sent, here.device.default_stream)
    ferry.copy(first, second)
    ferry.copy(second, third)
    assert here.read(third, here.device.default_stream) == sent.tobytes()


def test_the_array_interfaces_stream_is_ordered_both_ways(ferry, gpus):
    here, _ = gpus
    sent, src = noise(SIZE), here.allocate()
    here.queue_write(src, sent)
    described = Interface(sent, sent, data=(int(src.handle), False), stream=int(here.stream.handle))
    dst = ferry.alloc(1, SIZE)
    ferry.copy(described, dst)
    here.queue_write(src, noise(SIZE))
    here.stream.sync()
    assert same(read(ferry, dst, sent), sent)


def test_a_producer_is_asked_with_its_device_current(ferry, gpus):
    class Fussy:
        def __dlpack_device__(self):
            return src.__dlpack_device__()

        def __dlpack__(self, *, stream, max_version):
            assert (Device().device_id, stream) == (0, 1)
            return src.__dlpack__(stream=stream, max_version=max_version)

    here, there = gpus
    sent, src = noise(SIZE), here.allocate()
    here.queue_write(src, sent)
    here.stream.sync()
    there.device.set_current()
    assert same(read(ferry, Fussy(), sent), sent)
    assert Device().device_id == 1


def test_pinned_memory_is_finished_with_when_the_call_returns(ferry, gpus):
    here, _ = gpus
    sent, buffer = noise(SIZE), ferry.alloc(1, SIZE)
    src, dst = here.pin(sent), here.pin(noise(SIZE))
    ferry.copy(src, buffer)
    ctypes.memmove(int(src.handle), noise(SIZE).tobytes(), SIZE)
    ferry.copy(buffer, dst)
    assert ctypes.string_at(int(dst.handle), SIZE) == sent.tobytes()


@pytest.mark.parametrize("protocol", ["from_dlpack", "from_cuda_array_interface"])
def test_our_buffer_is_ready_on_the_consumers_stream(ferry, gpus, protocol):
    _, there = gpus
    sent, ours = noise(SIZE), ferry.alloc(1, SIZE)
    ferry.copy(filled(ferry, 0, sent), ours)
    there.device.set_current()
    view = getattr(StridedMemoryView, protocol)(ours, stream_ptr=int(there.stream.handle))
    assert (view.shape, view.dtype, view.device_id) == ((SIZE,), "uint8", 1)
    assert there.read(Buffer.from_handle(view.ptr, SIZE)) == sent.tobytes()


def test_an_exported_buffer_follows_the_default_stream(ferry, gpus):
    here, _ = gpus
    sent, ours, dst = noise(SIZE), ferry.alloc(0, SIZE), ferry.alloc(1, SIZE)
    theirs = Buffer.from_handle(ours.__cuda_array_interface__["data"][0], SIZE)
    here.queue_write(theirs, sent, here.device.default_stream)
    ferry.copy(ours, dst)
    assert same(read(ferry, dst, sent), sent)

    # Its memory is not given to a new buffer while that stream still uses it.
    here.queue_write(theirs, noise(SIZE), here.device.default_stream)
    del ours
    reused = filled(ferry, 0, sent)
    here.device.default_stream.sync()
    assert same(read(ferry, reused, sent), sent)


def test_a_stream_is_made_to_wait_for_a_receipt(ferry, gpus):
    _, there = gpus
    sent, dst = noise(SIZE), there.allocate()
    there.stream.sync()
    ferry.copy(filled(ferry, 0, sent), dst).order_before(there.stream)
    assert there.read(dst) == sent.tobytes()


def test_a_warm_copy_joins_a_graph(ferry, gpus):
    here, _ = gpus
    src, dst = ferry.alloc(0, SIZE), ferry.alloc(1, SIZE)
    on_stream = ferry.with_stream(here.stream)
    on_stream.copy(src, dst).wait()
    here.device.set_current()
    check(
        cu.cuStreamBeginCapture(
            here.stream.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        )
    )
    on_stream.copy(src, dst)
    with pytest.raises(gpuferry.Error, match="captured"):
        on_stream.copy(noise(SIZE), src)
    graph = check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(here.stream.handle)), 0))
    for _ in range(2):
        sent = noise(SIZE)
        on_stream.copy(sent, src)
        check(cu.cuGraphLaunch(graph, here.stream.handle))
        assert same(read(on_stream, dst, sent), sent)


def test_a_groups_call_joins_a_graph_with_no_switch(ferry):
    ticket, inputs = ferry.ticket(), [[noise(1000, "i4") for _ in range(2)] for _ in range(3)]

    def be_member(rank):
        stream, buffer = Gpu(rank).stream, ferry.alloc(rank, 4000)
        on_stream = ferry.with_stream(stream)
        with on_stream.join_group(ticket, rank, 2, gpu=rank) as group:
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            check(cu.cuStreamBeginCapture(stream.handle, mode))
            group.all_reduce(buffer, dtype="int32")
            graph = check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream.handle)), 0))
            for pair in inputs:
                on_stream.copy(pair[rank], buffer)
                check(cu.cuGraphLaunch(graph, stream.handle))
                assert same(read(on_stream, buffer, pair[0]), pair[0] + pair[1])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(be_member, range(2), timeout=60))


def taken_on(stream, ours):
    """A consumer's capsule, and its view of the memory."""
    capsule = ours.__dlpack__(stream=int(stream.handle))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return capsule, Buffer.from_handle(ctypes.c_uint64.from_address(tensor).value, SIZE)


def test_copies_are_ordered_with_a_consumers_stream_both_ways(ferry, gpus):
    here, _ = gpus
    ours, far = ferry.alloc(0, SIZE), ferry.alloc(1, SIZE)
    _capsule, theirs = taken_on(here.stream, ours)
    # The second time round, no probe holds a copy back.
    for _ in range(2):
        sent, answer = noise(SIZE), noise(SIZE)
        here.queue_write(theirs, sent)
        ferry.copy(ours, far)
        assert same(read(ferry, far, sent), sent)
        ferry.copy(filled(ferry, 1, answer), ours)
        assert here.read(theirs) == answer.tobytes()


@pytest.mark.parametrize("is_on_default_stream", [False, True])
def test_a_second_consumer_comes_after_the_first(ferry, gpus, is_on_default_stream):
    here, _ = gpus
    here.device.set_current()
    sent, ours, other = noise(SIZE), ferry.alloc(0, SIZE), here.device.create_stream()
    first = here.device.default_stream if is_on_default_stream else here.stream
    _capsule, theirs = taken_on(first, ours)
    here.queue_write(theirs, sent, first)
    _other_capsule, theirs = taken_on(other, ours)
    assert here.read(theirs, other) == sent.tobytes()


def test_a_buffer_is_not_reused_while_a_consumers_stream_writes_it(ferry, gpus):
    here, _ = gpus
    for _ in range(3):
        sent, ours = noise(SIZE), ferry.alloc(0, SIZE)
        read(ferry, ours, sent)
        here.queue_write(taken_on(here.stream, ours)[1], noise(SIZE))
        del ours
        new = filled(ferry, 0, sent)
        here.stream.sync()
        assert same(read(ferry, new, sent), sent)


def test_a_consumer_may_destroy_its_stream(ferry, gpus):
    here, _ = gpus
    sent, ours = noise(SIZE), ferry.alloc(0, SIZE)
    _capsule, theirs = taken_on(here.stream, ours)
    here.queue_write(theirs, sent)
    here.stream.close()
    assert same(read(ferry, ours, sent), sent)


def test_a_full_gpu_still_waits_for_a_consumer(ferry, gpus, standin):
    here, _ = gpus
    sent, ours = noise(SIZE), ferry.alloc(0, SIZE)
    read(ferry, ours, sent)
    _capsule, theirs = taken_on(here.stream, ours)
    here.queue_write(theirs, sent)
    inject("fail:cuMemAlloc=2")
    try:
        assert same(read(ferry, ours, sent), sent)
    finally:
        repair()


def test_a_capture_of_a_consumers_stream_is_unharmed(ferry, gpus):
    here, _ = gpus
    sent, ours, dropped = noise(SIZE), ferry.alloc(0, SIZE), ferry.alloc(0, SIZE)
    _capsule, theirs = taken_on(here.stream, ours)
    taken_on(here.stream, dropped)
    here.queue_write(theirs, sent)
    handle = here.stream.handle
    check(cu.cuStreamBeginCapture(handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    del dropped
    received = read(ferry, ours, sent)
    ferry.synchronize()
    check(cu.cuStreamEndCapture(handle))
    assert same(received, sent)


def test_a_copy_does_not_block_for_a_consumer_that_is_named_or_gone(ferry, gpus, standin):
    here, _ = gpus
    ours, far = ferry.alloc(0, SIZE), ferry.alloc(1, SIZE)
    ferry.copy(ours, far).wait()
    capsule, _ = taken_on(here.stream, ours)
    assert not ferry.with_stream(here.stream).copy(ours, far).is_done()
    assert ferry.copy(ours, far).is_done()
    del capsule
    assert not ferry.copy(ours, far).is_done()


def test_a_stream_may_have_only_a_pointer_as_cupys_has(ferry, gpus):
    here, _ = gpus
    sent, src, dst = noise(SIZE), here.allocate(), ferry.alloc(1, SIZE)
    here.queue_write(src, sent)
    stream = types.SimpleNamespace(ptr=int(here.stream.handle), device_id=0)
    ferry.with_stream(stream).copy(src, dst).order_before(stream)
    assert same(read(ferry, dst, sent), sent)


def test_managed_memory_is_refused_by_either_protocol(ferry, gpus):
    gpus[0].device.set_current()
    like, ours = noise(64), ferry.alloc(0, 64)
    pointer = check(cu.cuMemAllocManaged(128, cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL.value))
    described = Interface(like, like, data=(int(pointer) + 64, False))
    for managed in (described, Producer(described, like, device=(2, 0))):
        for ends in ((managed, ours), (ours, managed)):
            with pytest.raises(gpuferry.ArgumentError, match="managed memory"):
                ferry.copy(*ends)
    check(cu.cuMemFree(pointer))
