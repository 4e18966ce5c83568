"""Lifetimes, threads, signals, asyncio, exit and fork."""

import asyncio
import concurrent.futures
import gc
import os
import time
import weakref

import pytest
from support import (
    Interface,
    OldProducer,
    Producer,
    eventually,
    exported,
    filled,
    noise,
    read,
    run_program,
    same,
)

import gpuferry

HUNG_COPY = """
    import asyncio, os, signal, threading, time
    import gpuferry
    from support import Producer, filled, inject, noise, read, repair, same

    ferry = gpuferry.Ferry(timeout=600).with_route("staged")
    sent = noise(1 << 20)
    a, b = filled(ferry, 0, sent), ferry.alloc(1, sent.nbytes)
    ferry.prepare(0, 1, sent.nbytes)
    read(ferry, b, sent)
    inject("hang:host")
    receipt = ferry.copy(Producer(a, sent), b)
"""


@pytest.mark.parametrize("kind", [Interface, Producer, OldProducer])
def test_a_dropped_array_lives_until_its_copy_is_over(simulated, kind):
    sent = noise(1 << 20)
    src, dst = kind(filled(simulated, 7, sent), sent), simulated.alloc(0, sent.nbytes)
    simulated.copy(src, simulated.alloc(0, sent.nbytes)).wait()
    simulated.simulator.inject("hang:host")
    receipt, alive = simulated.copy(src, dst), weakref.ref(src)
    del src
    with pytest.raises(gpuferry.TimedOutError):
        receipt.wait(0.1)
    time.sleep(0.05)
    gc.collect()
    assert alive() is not None

    simulated.simulator.repair()
    receipt.wait()
    # No further call is needed to let it go.
    eventually(lambda: alive() is None)
    assert same(read(simulated, dst, sent), sent)


def test_host_memory_is_let_go_when_a_call_returns_or_raises(simulated):
    memory, buffer = bytearray(8), simulated.alloc(0, 8)
    simulated.copy(buffer, memory)
    memory.append(1)
    with pytest.raises(gpuferry.ArgumentError):
        simulated.copy(memory, buffer)
    memory.append(2)
    assert memory[8:] == b"\1\2"


def test_each_capsule_is_deleted_once_also_if_it_is_refused(simulated):
    sent = noise(8)
    buffer = filled(simulated, 0, sent)
    simulated.copy(Producer(buffer, sent), simulated.alloc(1, 8))
    with pytest.raises(gpuferry.ArgumentError):
        simulated.copy(OldProducer(buffer, sent), simulated.alloc(1, 9))
    simulated.synchronize()
    eventually(lambda: not exported)


def test_an_exported_buffer_lives_as_long_as_its_capsule(simulated):
    class Exporter:
        def __init__(self, buffer, **keywords):
            self.capsule = buffer.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **keywords):
            return self.capsule

    sent = noise(4096)
    for keywords, name in [({}, '"dltensor"'), ({"max_version": (1, 2)}, '"dltensor_versioned"')]:
        exporter = Exporter(filled(simulated, 0, sent), **keywords)
        assert name in repr(exporter.capsule)
        simulated.synchronize()
        filled(simulated, 0, noise(4096))
        assert same(read(simulated, exporter, sent), sent)
        with pytest.raises(gpuferry.ArgumentError, match="no unused DLPack capsule"):
            read(simulated, exporter, sent)

    # Two of these would not fit, so a capsule that nobody consumed must free its buffer.
    for _ in range(2):
        simulated.alloc(1, 13 << 30).__dlpack__()
    with pytest.raises(BufferError):
        simulated.alloc(1, 8).__dlpack__(dl_device=(1, 0))


def test_threads_share_buffers_without_deadlock(simulated):
    sent = noise(4096)
    a, b = filled(simulated, 0, sent), filled(simulated, 7, sent)

    def copy_often(pair):
        for _ in range(100):
            simulated.copy(*pair)
            simulated.copy_many([pair])
        return read(simulated, pair[1], sent)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(
            same(out, sent) for out in pool.map(copy_often, [(a, b), (b, a)] * 2, timeout=60)
        )


def test_many_receipts_are_awaited_at_once(simulated):
    sent = noise(1 << 16)
    src = filled(simulated, 7, sent)
    copies = [simulated.alloc(0, sent.nbytes) for _ in range(50)]

    async def copy_all():
        receipts = [simulated.copy(src, each) for each in copies]
        await asyncio.wait_for(asyncio.gather(*receipts), 60)
        assert all(receipt.is_done() for receipt in receipts)

    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(3):
        asyncio.run(copy_all())
    eventually(lambda: gc.collect() >= 0 and len(os.listdir("/proc/self/fd")) <= descriptors)
    assert same(read(simulated, copies[-1], sent), sent)


def test_awaiting_lets_other_tasks_run_and_can_be_cancelled(standin):
    program = """
    async def wait():
        await receipt

    async def main():
        cancelled, first, second = (asyncio.create_task(wait()) for _ in range(3))
        await asyncio.sleep(0.1)
        cancelled.cancel()
        assert not first.done()
        repair()
        await asyncio.gather(first, second)
        print(cancelled.cancelled(), same(read(ferry, b, sent), sent))

    asyncio.run(main())
    """
    assert run_program(HUNG_COPY + program) == "True True\n"


@pytest.mark.parametrize(
    "wait", ["receipt.wait()", "receipt.wait(600)", "ferry.synchronize()", "read(ferry, b, sent)"]
)
def test_a_wait_releases_the_gil_and_answers_ctrl_c(standin, wait):
    program = f"""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        {wait}
    except KeyboardInterrupt:
        repair()
        receipt.wait()
        print(same(read(ferry, b, sent), sent))
    """
    assert run_program(HUNG_COPY + program) == "True\n"


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "del ferry, a, b, receipt",
        "threading.Thread(target=receipt.wait, daemon=True).start(); time.sleep(0.1)",
        "repair(); [ferry.copy(Producer(a, sent), b) for _ in range(100)]",
    ],
)
def test_the_interpreter_exits_with_work_in_flight(standin, ending):
    assert run_program(f"{HUNG_COPY}\n    {ending}; print('bye')") == "bye\n"


def test_use_after_a_fork_is_an_error(standin):
    program = """
    import sys, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    if os.fork() == 0:
        for call in (
            receipt.wait,
            receipt.is_done,
            receipt.__await__,
            ferry.synchronize,
            gpuferry.Ferry,
            a.__dlpack__,
            lambda: ferry.copy(a, b),
            lambda: ferry.copy(sent, b),
            lambda: ferry.alloc(0, 8),
            lambda: ferry.with_stream(1, gpu=0),
        ):
            try:
                call()
            except gpuferry.Error as error:
                print("spawn" in str(error), end=" ")
        del ferry, a, b, receipt
        sys.exit()
    assert os.wait()[1] == 0
    repair()
    print(same(read(ferry, b, sent), sent))
    """
    assert run_program(HUNG_COPY + program).split() == ["True"] * 11


def test_importing_starts_nothing_and_needs_nothing():
    program = """
    import os, sys
    import gpuferry
    assert not {"numpy", "torch", "asyncio"} & set(sys.modules)
    assert "libcuda" not in open("/proc/self/maps").read()
    assert len(os.listdir("/proc/self/task")) == 1
    if os.fork() == 0:
        print(gpuferry.Ferry(machine="1xh100").alloc(0, 8).nbytes)
        sys.exit()
    assert os.wait()[1] == 0
    """
    assert run_program(program) == "8\n"
