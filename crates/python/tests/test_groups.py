"""Groups. Members are threads with machines of their own, or processes on the stand-in."""

import concurrent.futures
import threading

import numpy
import pytest
from support import RANDOM, Interface, filled, noise, read, run_program, same

import gpuferry


def with_members(play):
    ferries = [gpuferry.Ferry("2x3090-nvlink", pinned_limit=1 << 20) for _ in range(2)]
    ticket = ferries[0].ticket()

    def be_member(rank):
        with ferries[rank].join_group(ticket, rank, 2, gpu=rank) as group:
            play(ferries[rank], group)
        assert ferries[rank].simulator.hazards == []

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(be_member, range(2), timeout=60))


def test_any_kind_of_array_is_sent_and_received():
    sent = [noise((300, 500), "f4") for _ in range(2)]

    def play(ferry, group):
        mine, theirs, peer = sent[group.rank], sent[1 - group.rank], 1 - group.rank
        src, dst = filled(ferry, group.gpu, mine), ferry.alloc(group.gpu, mine.nbytes)
        assert group.exchange(peer, src, peer, Interface(dst, mine)).route == "direct"
        assert same(read(ferry, dst, theirs), theirs)
        with pytest.raises(gpuferry.ArgumentError, match="overlap"):
            group.exchange(peer, src, peer, src)

        if group.rank == 0:
            with pytest.raises(gpuferry.ArgumentError, match="600000 bytes"):
                group.send(1, src)
            group.send(1, Interface(src, mine, mine[::2].T))
            group.send(1, b"of any length")
        else:
            with pytest.raises(gpuferry.ArgumentError, match="600000 bytes"):
                group.recv(0, bytearray(7))
            out = noise((150, 500), "f4")
            group.recv(0, out.T)
            assert same(out, theirs[::2])
            assert group.wait_for_message(0) == 13
            assert read(ferry, group.recv_new(0), noise(13)).tobytes() == b"of any length"

    with_members(play)


def test_a_queued_call_returns_before_its_peer_has_made_its_own():
    inputs, has_returned = [noise(1000, "i4") for _ in range(2)], threading.Event()

    def play(ferry, group):
        group.check_runner("kernels")
        group.queued = True
        buffer = filled(ferry, group.gpu, inputs[group.rank])
        assert group.rank == 0 or has_returned.wait(60)
        receipt = group.all_reduce(buffer, dtype="int32")
        has_returned.set()
        receipt.wait()
        assert same(read(ferry, buffer, inputs[0]), inputs[0] + inputs[1])

        on_the_host = inputs[group.rank].copy()
        assert group.broadcast(on_the_host, root=1).route == "direct"
        assert same(on_the_host, inputs[1])
        if group.rank == 0:
            group.queued = False
            group.send(1, b"of any length")
        else:
            assert (group.recv_new(0).nbytes, group.queued) == (13, True)

    with_members(play)


def test_a_runner_can_be_disabled():
    ferry = gpuferry.Ferry("2x3090-nvlink", disable=["kernels", "nccl"])
    with ferry.join_group(ferry.ticket(), 0, 1, gpu=0) as group:
        with pytest.raises(gpuferry.Error, match="disabled"):
            group.check_runner("kernels")
        with pytest.raises(gpuferry.ArgumentError, match="copy-engines"):
            group.check_runner("elves")


def test_a_bad_argument_is_told_to_the_peer_and_the_group_goes_on():
    sent = noise(5, "i4")

    def play(ferry, group):
        if group.rank == 0:
            with pytest.raises(TypeError):
                group.send(1, "no array")
            with pytest.raises(gpuferry.ArgumentError):
                group.all_reduce(sent.copy(), op="mode")
            both = ferry.alloc(group.gpu, sent.nbytes)
            with pytest.raises(gpuferry.ArgumentError, match="overlap"):
                group.exchange(1, both, 1, both)
            group.send(1, sent)
            return
        out = noise(5, "i4")
        for call in (
            lambda: group.recv(0, out),
            lambda: group.all_reduce(out),
            lambda: group.exchange(0, sent, 0, out),
        ):
            with pytest.raises(gpuferry.ArgumentError, match="rank 0 has refused"):
                call()
        assert group.wait_for_any_message() == (0, sent.nbytes)
        group.recv(0, out)
        assert same(out, sent)

    with_members(play)


def test_a_group_broadcasts_splits_and_takes_each_ranks_own_counts():
    inputs = [noise(6, "i4") for _ in range(2)]

    def play(ferry, group):
        rank, array = group.rank, inputs[group.rank].copy()
        group.broadcast(array, root=1)
        assert same(array, inputs[1])

        sent, received = [([1, 5], [1, 2]), ([2, 4], [5, 4])][rank]
        out = noise(sum(received), "i4")
        group.all_to_all(inputs[rank], out, own_counts=(sent, received))
        parts = [inputs[0][:1], inputs[1][:2]] if rank == 0 else [inputs[0][1:], inputs[1][2:]]
        assert same(out, numpy.concatenate(parts))

        whole = numpy.concatenate([inputs[rank]] * 2)
        buffer = filled(ferry, group.gpu, whole)
        own = Interface(buffer, whole, whole[6 * rank : 6 * rank + 6])
        group.all_gather(own, Interface(buffer, whole))
        assert same(read(ferry, buffer, whole), numpy.concatenate(inputs))

        with group.split(0, key=-rank) as turned:
            assert (turned.rank, turned.size) == (1 - rank, 2)
            turned.barrier()
        assert group.split(None) is None

    with_members(play)


def test_every_collective_gives_numpys_result():
    inputs = [RANDOM.integers(-1000, 1000, 12, "i4") for _ in range(2)]
    total, whole = inputs[0] + inputs[1], numpy.concatenate(inputs)

    def play(ferry, group):
        rank, mine = group.rank, inputs[group.rank]
        half = slice(6 * rank, 6 * rank + 6)
        buffer = filled(ferry, group.gpu, mine)
        group.all_reduce(buffer, dtype="int32")
        assert same(read(ferry, buffer, total), total)

        small, middling, large = (noise(count, "i4") for count in (6, 12, 24))
        group.reduce_scatter(mine, small)
        assert same(small, total[half])
        group.all_gather(mine, large)
        assert same(large, whole)
        middling[:] = mine
        group.all_to_all(middling)
        assert same(middling, numpy.concatenate([each[half] for each in inputs]))
        group.scatter(mine if rank == 1 else None, small, root=1)
        assert same(small, inputs[1][half])
        large[:] = 0
        group.gather(mine, large, root=0)
        group.reduce(mine, middling if rank == 0 else None, root=0, op="max")
        assert same(large, whole * (rank == 0))
        assert rank == 1 or same(middling, numpy.maximum(*inputs))

    with_members(play)


def test_members_whose_dtypes_differ_are_both_told():
    def play(ferry, group):
        rank, peer = group.rank, 1 - group.rank
        mine, out = (noise(count, ["f4", "i4"][rank]) for count in (6, 12))
        for call in (
            lambda: group.recv(0, mine) if rank else group.send(1, mine),
            lambda: group.all_gather(mine, out),
            lambda: group.all_to_all(mine),
            lambda: group.all_gather(noise(8), noise(16), dtype=["float16", "bfloat16"][rank]),
        ):
            with pytest.raises(gpuferry.ArgumentError, match="converts nothing"):
                call()
        # Each direction has a dtype of its own, and a row of bytes stands for any.
        group.exchange(peer, mine, peer, noise(6, "f4") if rank else bytearray(24))

    with_members(play)


def test_a_wait_times_out_or_is_cancelled_and_the_group_goes_on():
    has_waited = threading.Event()

    def play(ferry, group):
        if group.rank == 0:
            has_waited.wait(60)
            group.send(1, b"late")
            return
        with pytest.raises(gpuferry.TimedOutError):
            group.recv_new(0, timeout=0.05)
        threading.Timer(0.5, group.cancel).start()
        with pytest.raises(gpuferry.CancelledError):
            group.recv_new(0)
        has_waited.set()
        assert group.recv_new(0).nbytes == 4
        with pytest.raises(gpuferry.GroupEndedError, match="rank 0 has left") as caught:
            group.recv_new(0)
        assert caught.value.rank == 0
        group.close()
        with pytest.raises(gpuferry.ArgumentError, match="closed"):
            group.send(0, b"")

    with_members(play)


def test_processes_answer_ctrl_c_and_name_one_that_is_killed(ferry):
    program = """
    import os, signal, subprocess, sys, threading
    import gpuferry

    MEMBER = '''if True:
        import gpuferry, sys
        group = gpuferry.Ferry().join_group(bytes.fromhex(input()), 1, 2, gpu=1)
        group.send(0, group.recv_new(0))
        input()
    '''
    ferry = gpuferry.Ferry().with_transport("shared-memory")
    ticket = ferry.ticket()
    child = subprocess.Popen([sys.executable, "-c", MEMBER], stdin=subprocess.PIPE, text=True)
    print(ticket.hex(), file=child.stdin, flush=True)
    group = ferry.join_group(ticket, 0, 2, gpu=0)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        group.recv_new(1)
    except KeyboardInterrupt:
        sent, echo = os.urandom(1 << 20), bytearray(1 << 20)
        print(group.send(1, sent).route)
    group.recv(1, echo)
    child.kill()
    try:
        group.recv_new(1)
    except gpuferry.GroupEndedError as error:
        print(echo == sent, error.rank)
    child.communicate()
    """
    assert run_program(program).split() == ["staged", "True", "1"]
