"""Settings that every test shares."""

import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.engine.kit import Go, virtual_options

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
# For a search by hand: HYPOTHESIS_PROFILE=thorough pytest tests/engine/test_promises.py
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=400, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Hypothesis mixes in the constants of whichever modules are loaded, so a seed would give other
# examples on each xdist worker.
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants


def pytest_configure(config):
    config.addinivalue_line("markers", "virtual_time: the clock jumps whenever every task waits")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    if request.node.get_closest_marker("virtual_time"):
        return request.param, virtual_options(request.param)
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def go(request):
    return Go(streamed=request.param)
