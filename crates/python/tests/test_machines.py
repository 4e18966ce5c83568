"""Plans, the topology, the simulator, settings and errors."""

import doctest
import inspect
from pathlib import Path

import pytest
from support import filled, noise, read, same

import gpuferry


def test_the_topology_describes_the_machine(simulated):
    topology = simulated.topology
    assert topology.is_simulated and "dual-socket-8x3090" in gpuferry.presets()
    assert [(gpu.ordinal, gpu.numa_node) for gpu in topology.gpus[3:5]] == [(3, 0), (4, 1)]
    assert "3090" in topology.gpus[0].name
    assert (topology.link(0, 7), topology.peer_access(0, 7)) == ("SYS", False)


def test_a_plan_says_why_and_follows_its_handle(simulated):
    plan = simulated.plan(7, 0, 256 << 20)
    assert plan.route == "staged" and plan.reason in str(plan) and "peer" in plan.rejected["direct"]
    assert plan.predicted_gbs == pytest.approx((256 << 20) / plan.predicted_seconds / 1e9, rel=1e-3)
    assert simulated.with_route("driver").prepare(7, 0, 256 << 20).route == "driver"
    assert (
        simulated.plan("host", 0, 1 << 20).predicted_gbs
        < simulated.plan("pinned", 0, 1 << 20).predicted_gbs
    )
    mesh = gpuferry.Ferry(machine="4xa100-mesh")
    assert mesh.with_via([2, 3]).plan(0, 1, 1 << 30).route == "multipath"
    assert gpuferry.Ferry("4xa100-mesh", disable=["direct"]).plan(0, 1, 1 << 20).route != "direct"


def test_a_machine_file_is_simulated(tmp_path):
    path = tmp_path / "topo.txt"
    path.write_text("\tGPU0\tGPU1\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n")
    assert gpuferry.Ferry(machine=path).topology.link(0, 1) == "NV4"


def test_a_link_that_loses_bytes_is_passed_over():
    ferry = gpuferry.Ferry(machine="2x3090-nvlink", faults=["drop:direct:0-1"])
    sent = noise(1 << 20)
    dst = ferry.alloc(1, sent.nbytes)
    assert ferry.copy(filled(ferry, 0, sent), dst).route != "direct"
    assert same(read(ferry, dst, sent), sent)


def test_a_hang_is_a_timeout_on_the_virtual_clock():
    ferry = gpuferry.Ferry(machine="2x3090-nvlink", timeout=5)
    a, b = ferry.alloc(0, 64), ferry.alloc(1, 64)
    ferry.copy(a, b).wait()
    ferry.simulator.inject("hang:direct")
    receipt, started = ferry.copy(a, b), ferry.simulator.now
    for timeout in (0, 0.5, None):
        with pytest.raises(gpuferry.TimedOutError) as caught:
            receipt.wait(timeout)
    assert ferry.simulator.now - started == pytest.approx(5.5, abs=0.1)
    assert (caught.value.route, caught.value.is_retryable) == ("direct", True)
    ferry.simulator.repair()
    receipt.wait(float("inf"))


def test_errors_have_a_class_and_name_their_gpu(simulated):
    with pytest.raises(gpuferry.OutOfMemoryError) as caught:
        simulated.alloc(3, 1 << 40)
    assert (caught.value.gpu, caught.value.is_fatal) == (3, False)
    with pytest.raises(gpuferry.NoRouteError):
        simulated.with_route("direct").plan(7, 0, 64)


def test_bad_settings_are_refused_with_their_cause(simulated, tmp_path):
    (tmp_path / "junk").write_bytes(noise(100))
    for call, cause in [
        (lambda: gpuferry.Ferry(machine="dgx-9"), "dgx1-v100"),
        (lambda: gpuferry.Ferry(machine=tmp_path / "junk"), "junk"),
        (lambda: gpuferry.Ferry(faults=["hang:direct"]), "give `machine` too"),
        (lambda: gpuferry.Ferry("1xh100", faults=["melt:direct"]), "melt"),
        (lambda: gpuferry.Ferry("1xh100", timeout=float("nan")), "give seconds"),
        (lambda: gpuferry.Ferry("1xh100", pinned_limit=1), "no room for a ring"),
        (lambda: gpuferry.Ferry("1xh100", profile=tmp_path / "junk"), "profile cannot be used"),
        (lambda: simulated.alloc(-1, 4), "negative"),
        (lambda: simulated.alloc(8, 4), "8 visible GPUs"),
        (lambda: simulated.topology.link(0, 8), "8 visible GPUs"),
        (lambda: simulated.plan("disk", 0, 4), "pinned"),
        (lambda: simulated.with_route("fast"), "the routes are"),
        (lambda: simulated.with_priority("high"), "urgent"),
        (lambda: simulated.with_stream(1), "give `gpu` too"),
        (lambda: simulated.with_stream(5, gpu=0), "not a CUDA stream"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def test_all_that_is_public_has_a_docstring_and_the_example_runs():
    for name in set(gpuferry.__all__) - {"__version__"}:
        item = getattr(gpuferry, name)
        assert inspect.getdoc(item), name
        for member, value in getattr(item, "__dict__", {}).items():
            assert member.startswith("_") or value.__doc__ or value is None, (name, member)
    results = doctest.testmod(gpuferry)
    assert results.attempted > 0 and results.failed == 0


def test_the_manuals_example_runs():
    manual = Path(__file__).parents[3] / "docs/python.md"
    first = manual.read_text().split("```python\n")[1].split("```")[0]
    names = {}
    exec(first, names)
    assert names["receipt"].is_done()
