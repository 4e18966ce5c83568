"""Tests of `simulated` run anywhere. Those of `ferry` need two GPUs, or `gpuferry standin`."""

import os

import pytest

import gpuferry


@pytest.fixture(scope="session")
def shared_simulated():
    """One for all tests, since probing takes most of their time."""
    return gpuferry.Ferry(machine="dual-socket-8x3090")


@pytest.fixture
def simulated(shared_simulated):
    ferry = shared_simulated
    yield ferry
    ferry.simulator.repair()
    ferry.synchronize()
    assert ferry.simulator.hazards == []


@pytest.fixture(scope="session")
def ferry():
    if "GPUFERRY_STANDIN_MACHINE" in os.environ:
        return gpuferry.Ferry()
    try:
        ferry = gpuferry.Ferry()
    except gpuferry.NoDriverError as error:
        pytest.skip(str(error))
    if len(ferry.topology.gpus) < 2:
        pytest.skip("it needs two GPUs")
    return ferry


@pytest.fixture
def standin():
    if "GPUFERRY_STANDIN_MACHINE" not in os.environ:
        pytest.skip("it needs `gpuferry standin`")
