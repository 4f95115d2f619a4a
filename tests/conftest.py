"""Settings that every test shares."""

import os

import pytest
from hypothesis import HealthCheck, settings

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
    "thorough", settings.get_profile("quick"), max_examples=1500, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
