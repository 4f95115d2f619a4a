"""How a task on asyncio goes on once a thread has called its sync function."""

import asyncio
import gc
import threading
import weakref
from contextvars import ContextVar

import pytest

from haltwise.engine.driver import sync_calls
from haltwise.engine.driver.sync_calls import in_thread

user = ContextVar("user")


def ended_together(loop, *tasks):
    """Start `tasks`, each with a call that ends before the loop hears of any, in their order."""
    gates = [threading.Event() for _ in tasks]
    started = [loop.create_task(task(gate.wait)) for task, gate in zip(tasks, gates, strict=True)]
    loop.run_until_complete(asyncio.sleep(0))
    ended = sync_calls._newest()
    for count, gate in enumerate(gates, 1):
        gate.set()
        while len(ended) < count:
            threading.Event().wait(0.001)
    return started


@pytest.fixture
def loop():
    with asyncio.Runner() as runner:
        yield runner.get_loop()


@pytest.mark.parametrize("names", [["ann"], ["ann", "bob"]], ids=["alone", "together"])
def test_each_task_goes_on_as_itself_with_its_own_context(loop, names):
    def named(name):
        async def task(call):
            user.set(name)
            own = asyncio.current_task()
            await in_thread(call)
            return user.get(), asyncio.current_task() is own

        return task

    tasks = ended_together(loop, *map(named, names))
    assert loop.run_until_complete(asyncio.gather(*tasks)) == [(name, True) for name in names]


def test_tasks_go_on_in_the_order_in_which_their_calls_ended(loop):
    order = []

    async def task(call):
        await in_thread(call)
        order.append(asyncio.current_task())

    tasks = ended_together(loop, task, task, task)
    loop.run_until_complete(asyncio.wait(tasks))
    assert order == tasks


def test_a_thread_that_is_abandoned_does_not_keep_its_task_alive(loop):
    gate = threading.Event()
    task = loop.create_task(in_thread(gate.wait))
    loop.call_soon(task.cancel)
    loop.run_until_complete(asyncio.wait([task]))
    task = weakref.ref(task)
    gc.collect()
    is_freed = task() is None
    gate.set()
    assert is_freed


@pytest.mark.parametrize("place", [0, 1])
def test_a_task_that_is_cancelled_as_its_call_ends_strands_no_other(loop, place):
    tasks = ended_together(loop, in_thread, in_thread)
    tasks[place].cancel()
    loop.run_until_complete(asyncio.wait(tasks, timeout=5))
    assert tasks[place].cancelled()
    assert tasks[1 - place].result() is True


@pytest.mark.parametrize("place", [0, 1])
def test_a_task_that_exits_as_its_call_ends_strands_no_other(loop, place):
    async def exits(call):
        await in_thread(call)
        raise SystemExit

    tasks = ended_together(loop, *[exits if at == place else in_thread for at in range(2)])
    with pytest.raises(SystemExit):
        loop.run_forever()
    loop.run_until_complete(asyncio.wait(tasks, timeout=5))
    assert isinstance(tasks[place].exception(), SystemExit)
    assert tasks[1 - place].result() is True


def test_the_loop_has_a_turn_between_one_call_and_the_next(loop):
    async def chain():
        turns = []
        for number in range(200):
            loop.call_soon(turns.append, number)
            await in_thread(int)
            assert turns[-1] == number

    loop.run_until_complete(chain())
