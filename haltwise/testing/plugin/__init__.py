"""The pytest plugin.

pytest loads it in every project that has haltwise installed. So it is also installed as the
top-level `pytest_haltwise`, and imports nothing of haltwise until its fixture is used.
"""

from collections.abc import Iterator

import pytest


@pytest.fixture
def no_real_models() -> Iterator[None]:
    """Fail the test if it sends a request to a real model."""
    from haltwise.testing import block_real_models

    with block_real_models():
        yield
