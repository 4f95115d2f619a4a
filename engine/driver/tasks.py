"""Ways to start and await work that anyio lacks."""

from __future__ import annotations

import asyncio
import math
import sys
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import asynccontextmanager
from typing import Any, TypeVar, cast

import anyio
from anyio.abc import TaskGroup

from haltwise.engine.event_loops import asyncio_loop

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group whose first error rises as it is, and never as an `ExceptionGroup`."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first  # Outside the `except`, so that it keeps its own cause and context.


_detached: set[asyncio.Task[None]] = set()


def detach(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start `work` in a task that its caller need not wait for. It must raise nothing."""
    if loop := asyncio_loop():
        _detached.add(task := loop.create_task(work()))
        task.add_done_callback(_detached.discard)
    else:
        sys.modules["trio"].lowlevel.spawn_system_task(work)


@types.coroutine
def within(
    work: Coroutine[Any, Any, T], scope: anyio.CancelScope, deadline: float, at_once: bool
) -> Generator[Any, Any, T]:
    """Await `work`, with `deadline` on `scope` until it ends.

    Unless `at_once`, the deadline is set only at the first wait. Most guardrails never wait, and
    so need no timer. A tool may read its deadline, to pass it on.
    """
    try:
        if at_once:
            scope.deadline = deadline
        waits_for = work.send(None)
        if not at_once:
            scope.deadline = deadline
        while True:
            try:
                resume, given = work.send, (yield waits_for)
            except BaseException as error:
                resume, given = work.throw, error
            waits_for = resume(given)
    except StopIteration as ended:
        return cast(T, ended.value)
    finally:
        if scope.deadline == deadline and not scope.cancel_called:
            scope.deadline = math.inf
