"""Many time limits on one timer, against a clock that the test moves."""

import asyncio

import pytest

from haltwise.providers.http.watchdog import Watchdog

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def advance(monkeypatch):
    now = 0.0
    monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now)

    async def advance(seconds):
        nonlocal now
        now += seconds
        for _ in range(5):  # Enough passes for a timer to end a task.
            await asyncio.sleep(0)

    return advance


def waiting(watchdog, seconds):
    return asyncio.create_task(watchdog.wait_for(asyncio.Future(), seconds))


async def test_each_wait_ends_at_its_own_deadline(advance):
    watchdog = Watchdog()
    waits = [waiting(watchdog, seconds) for seconds in (30, 10, 20)]
    await advance(0)
    for ended in ([False, True, False], [False, True, True], [True, True, True]):
        await advance(10)
        assert [wait.done() for wait in waits] == ended
    assert all(isinstance(wait.exception(), TimeoutError) for wait in waits)


async def test_the_deadline_of_a_wait_that_is_over_ends_no_other(advance):
    watchdog = Watchdog()
    assert await watchdog.wait_for(asyncio.sleep(0, "first"), 10) == "first"
    await advance(9)
    second = waiting(watchdog, 10)
    await advance(0)
    await advance(9)
    assert not second.done()
    await advance(1)
    assert isinstance(second.exception(), TimeoutError)


async def test_a_wait_after_a_quiet_time_is_limited_too(advance):
    watchdog = Watchdog()
    cancelled = waiting(watchdog, 10)
    await advance(0)
    cancelled.cancel()
    await advance(100)
    later = waiting(watchdog, 10)
    await advance(0)
    await advance(10)
    assert cancelled.cancelled() and isinstance(later.exception(), TimeoutError)


async def test_an_answer_that_came_while_the_loop_was_busy_is_kept(advance):
    answer = asyncio.Future()
    wait = asyncio.create_task(Watchdog().wait_for(answer, 10))
    await advance(0)
    asyncio.get_running_loop().call_soon(answer.set_result, "in time")
    await advance(100)
    assert wait.result() == "in time"
